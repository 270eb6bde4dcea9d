"""HIP, CUDA and the CPU behind one interface, with one launcher and one timer."""
