"""How kernels are built and launched on each kind of device."""
