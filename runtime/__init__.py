"""The compiled model: its arguments, its executables and the device that they run on."""
