"""The C++ source of the native kernel, and the library built from it."""
