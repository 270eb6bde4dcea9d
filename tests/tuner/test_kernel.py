def test_the_decorator_on_triton_kernels(interpreted):
    interpreted("kernel_cases.py")
