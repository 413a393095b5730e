import pytest
import torch
from torchvision import models

from examples.shufflenet import ShuffleNetV2

WIDTHS = [8, 14, 20, 26, 16]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_equals_torchvision_in_outputs_and_gradients(device, memory_format):
    theirs = models.ShuffleNetV2([3, 1, 2], WIDTHS, num_classes=5)
    ours = ShuffleNetV2([3, 1, 2], WIDTHS, out_features=5)
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(3, 3, 48, 40).to(device, torch.float64, memory_format=memory_format)
    results = []
    for model in (ours, theirs):
        model.to(device, torch.float64, memory_format=memory_format)
        output = model(images.requires_grad_())
        inputs = [images, *model.parameters()]
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results)


def test_defaults_load_the_standard_model():
    ShuffleNetV2().load_state_dict(models.shufflenet_v2_x1_0().state_dict())


def test_small_images_keep_their_resolution_in_the_stem():
    model = ShuffleNetV2([2, 1, 2], WIDTHS, out_features=5, small_images=True)
    images = torch.randn(2, 3, 32, 32)
    assert model.maxpool(model.conv1(images)).shape == (2, 8, 32, 32)
    assert model(images).shape == (2, 5)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
def test_scripts():
    model = ShuffleNetV2([3, 1, 2], WIDTHS, out_features=5).eval()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(torch.jit.script(model)(images), model(images))
