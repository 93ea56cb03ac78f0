"""Makes Triton's interpreter quicker, and stricter where a GPU would be."""

import warnings
import weakref

import numpy as np
from triton.runtime import interpreter

from headrace.backends.cuda.moe import DeviceMoe
from headrace.backends.cuda.weights import DeviceMatrix

_launch = interpreter.GridExecutor.__call__
_patch_lang = interpreter._patch_lang
_upload_lora = DeviceMatrix._upload_lora
_update_addresses = DeviceMoe.update_addresses


def adapt():
    builder, bounds, patched = interpreter.InterpreterBuilder, [], set()
    addressed = weakref.WeakValueDictionary()  # live tensors that kernels reach through address tables

    def upload_lora(matrix, *args):
        tensor = _upload_lora(matrix, *args)
        addressed[id(tensor)] = tensor
        return tensor

    def update_addresses(moe_weights):
        _update_addresses(moe_weights)
        tensors = (
            each
            for projection in moe_weights._projections
            for matrix, bias in projection
            for slab in matrix.slabs
            for each in (*slab, bias)
        )
        addressed.update({id(tensor): tensor for tensor in tensors if tensor is not None})

    def launch(executor, *args, **kwargs):
        tensors = [arg for arg in args if hasattr(arg, "data_ptr")] + list(addressed.values())
        assert all(tensor.is_contiguous() for tensor in tensors)
        bounds[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        patched.clear()
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            _launch(executor, *args, **kwargs)

    def call(function, *args, **kwargs):
        """The original patches the whole language anew on every call, which is most of a kernel's time."""
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            _patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    def checked(access, mask_at):
        def check(self, pointers, *args, **kwargs):
            touched = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
            if touched.size:
                low, high = int(touched.min()), int(touched.max())
                assert any(start <= low and high < end for start, end in bounds), "an access left its tensor"
            return access(self, pointers, *args, **kwargs)

        return check

    def dot(_, a, b, sums, *__):
        """Like a tensor core's, and unlike a BLAS's, each element is the same whatever the tile's shape."""
        exact = np.matmul(a.data, b.data, dtype=np.float64) + sums.data
        return interpreter.TensorHandle(exact.astype(sums.data.dtype), sums.dtype.scalar)

    DeviceMatrix._upload_lora, DeviceMoe.update_addresses = upload_lora, update_addresses
    interpreter.GridExecutor.__call__ = launch
    interpreter.InterpretedFunction.__call__ = call
    builder.create_masked_load = checked(builder.create_masked_load, 0)
    builder.create_masked_store = checked(builder.create_masked_store, 1)
    builder.create_dot = dot
    # The overflow checks do nothing outside debug mode, at several times the cost of the arithmetic.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
