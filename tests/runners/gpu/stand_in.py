"""A GPU made of the CPU and Triton's interpreter, which is as unforgiving as a real one.

- A graph replays the operations that were captured, on the same memory, and none of the Python.
- A download holds rubbish until the next wait.
- A kernel that reads or writes outside the tensors that it was given fails.
- A product that is then added or subtracted is not rounded first, as the compiler fuses the two.
"""

import contextlib
from functools import cache

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime import interpreter

from paceline.runners.gpu.device import Device


class StandIn(Device):
    def __init__(self, processors=4, free_bytes=2**40):
        self.place, self.name, self.processors = torch.device("cpu"), "stand-in", processors
        self.free, self.waits, self.replays = free_bytes, 0, 0
        self._downloads = []

    def selected(self):
        return contextlib.nullcontext()

    def staging(self, size_bytes):
        return torch.full((size_bytes,), 255, dtype=torch.uint8)

    def download(self, tensor):
        copy = super().download(tensor)
        self._downloads.append((copy, copy.clone()))
        copy.view(torch.uint8).fill_(255)
        return copy

    def wait(self):
        self.waits += 1
        while self._downloads:
            torch.Tensor.copy_(*self._downloads.pop())

    def capture(self, works):
        return [self._capture(work) for work in works]

    def _capture(self, work):
        with Recording(run_kernels=False) as recording:
            result = work()

        def replay():
            self.replays += 1
            recording.replay()

        return replay, result

    def free_bytes(self):
        return self.free

    def release(self):
        pass


class Recording(TorchDispatchMode):
    """Notes every operation and launch, and refuses one that would make the host wait."""

    active = None

    def __init__(self, run_kernels):
        super().__init__()
        self.calls, self.run_kernels = [], run_kernels

    def __enter__(self):
        Recording.active = self
        return super().__enter__()

    def __exit__(self, *exception):
        Recording.active = None
        return super().__exit__(*exception)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waiting & {*operation.tags}, f"{operation} waits for the device"
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            again = operation(*args, **kwargs)
            if result is not None:
                result.copy_(again)


def harden_the_interpreter(patch):
    builder, function = interpreter.InterpreterBuilder, interpreter.InterpretedFunction
    run, dot, cast = function.run, builder.create_dot, builder.cast_impl
    extents = []

    def launch(kernel, *args, **kwargs):
        if recording := Recording.active:
            recording.calls.append((launch, (kernel, *args), kwargs, None))
            if not recording.run_kernels:
                return
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        assert all(tensor.is_contiguous() for tensor in tensors)
        extents[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
        patch_once.cache_clear()
        with _disable_current_modes(), np.errstate(all="ignore"):  # masked lanes hold anything
            run(kernel, *args, **kwargs)

    def bounded(access, mask_index):
        def checked(self, pointers, *args):
            touched = pointers.data[
                np.broadcast_to(args[mask_index].data != 0, pointers.data.shape)
            ]
            if touched.size:
                low, high = touched.min(), touched.max()
                assert any(a <= low and high < b for a, b in extents), "outside every tensor"
            return access(self, pointers, *args)

        return checked

    # The interpreter holds bfloat16 as integers. It multiplies those, and truncates to make them.
    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        values = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def rounding_cast(self, handle, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(handle), to)
        bits = torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def unrounded_product(self, a, b):
        product = self.binary_op(a, b, np.multiply)
        product.unrounded = a.data.astype(np.float64) * b.data
        return product

    def fused(operation):
        def with_one_rounding(self, a, b):
            result = self.binary_op(a, b, operation)
            if hasattr(a, "unrounded") or hasattr(b, "unrounded"):
                exact = operation(*(getattr(each, "unrounded", each.data) for each in (a, b)))
                result.data = exact.astype(result.data.dtype)
            return result

        return with_one_rounding

    # Only for speed: it prepares the language anew for each call of one function from another.
    @cache
    def patch_once(module):
        interpreter._patch_lang(callers[module])

    callers = {}

    def call(self, *args, **kwargs):
        callers[self.fn.__module__] = self.fn
        patch_once(self.fn.__module__)
        return self.rewrite()(*args, **kwargs)

    patch.setattr(function, "run", launch)
    patch.setattr(function, "__call__", call)
    patch.setattr(builder, "create_masked_load", bounded(builder.create_masked_load, 0))
    patch.setattr(builder, "create_masked_store", bounded(builder.create_masked_store, 1))
    patch.setattr(builder, "create_fmul", unrounded_product)
    patch.setattr(builder, "create_fadd", fused(np.add))
    patch.setattr(builder, "create_fsub", fused(np.subtract))
    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_dot", lambda s, a, b, *c: dot(s, widened(a), widened(b), *c))
