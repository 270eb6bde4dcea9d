"""For tests that run Triton's interpreter on PyTorch's tensors."""

from triton.runtime import interpreter


def allow_run_time_loops():
    """Triton 3.6 expects a NumPy that turns an array of one element into an int."""
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index
