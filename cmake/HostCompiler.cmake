# Older compilers take -std=c++23, and then fail minutes later on parts of it that they lack.
set(oldest_GNU 16)
set(oldest_Clang 22)
set(oldest "${oldest_${CMAKE_CXX_COMPILER_ID}}")
if(oldest AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  message(FATAL_ERROR " ${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}.\n"
    " Point CXX at GCC ${oldest_GNU} or newer, or at Clang ${oldest_Clang} or newer.")
endif()
