"""The parts of the random draw: its cases, the interfaces that call them, and the verdict."""
