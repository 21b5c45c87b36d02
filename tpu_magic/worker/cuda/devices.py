"""Sends tensors and models to the TPU where the code asks for a GPU."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch._dynamo.eval_frame import skip_code

from tpu_magic.patching import CALLER, OPTIONAL, Feature, substitute, wrap
from tpu_magic.protocol.frames import is_users_code
from tpu_magic.source.devices import names_a_gpu
from tpu_magic.worker.checks.replicas import Replicas
from tpu_magic.worker.core import current, local_cores
from tpu_magic.worker.cuda.sparse import dense
from tpu_magic.worker.reporting.adaptations import CUDA, Adaptations, note
from tpu_magic.worker.torch_patching.builtin_functions import wrap_builtin
from tpu_magic.worker.training.placement import swap_parameters

_FROM_DATA = ("tensor", "as_tensor", "asarray")
_NOISE = ("rand", "randn", "rand_like", "randn_like", "normal")
_OTHER_FACTORIES = """
    zeros ones empty full zeros_like ones_like empty_like full_like randint randint_like randperm arange linspace
    logspace eye empty_strided scalar_tensor tril_indices triu_indices hann_window hamming_window blackman_window
    bartlett_window kaiser_window sparse_coo_tensor
""".split()
_NEW = ("new_tensor", "new_zeros", "new_ones", "new_empty", "new_full")
_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_GPU_COMPILERS = (None, "inductor", "cudagraphs")


def install() -> None:
    for name in _FROM_DATA:
        wrap_builtin(name, _from_data, Feature.GPU_CODE)
    for name in _NOISE:
        wrap_builtin(name, _noise, Feature.GPU_CODE)
    for name in _OTHER_FACTORIES:
        wrap_builtin(name, _create, OPTIONAL)
    for name in _NEW:
        wrap(f"torch:Tensor.{name}", _create, OPTIONAL)
    for name in _TYPES:
        substitute(f"torch.cuda:{name}Tensor", _tensor_type, OPTIONAL)
    wrap("torch:Tensor.to", _move_tensor, Feature.GPU_CODE)
    wrap("torch:Tensor.cuda", _cuda, Feature.GPU_CODE)
    wrap("torch:Tensor.type", _convert, OPTIONAL)
    wrap("torch:Tensor.pin_memory", _pin, OPTIONAL)
    wrap("torch:Tensor.record_stream", lambda *_: None, OPTIONAL)
    substitute("torch:Tensor.is_cuda", _is_cuda_to_the_user, OPTIONAL)
    wrap("torch:nn.Module.to", _move_model, Feature.GPU_CODE)
    wrap("torch:nn.Module.to_empty", _create, OPTIONAL)
    wrap("torch:nn.Module.cuda", _cuda, Feature.GPU_CODE)
    wrap("torch:nn.Module.cpu", _model_to_cpu, Feature.GPU_CODE)
    wrap("torch.utils._device:DeviceContext.__init__", _default_device, OPTIONAL)
    substitute("torch:Generator", _generator_on_the_host, OPTIONAL)
    wrap("torch.nn.parallel.data_parallel:DataParallel.__init__", _pass_through, Feature.GPU_CODE)
    wrap("torch.optim.optimizer:Optimizer.add_param_group", _add_unfused, Feature.GPU_CODE)
    wrap("torch.nn.utils:clip_grad_norm_", _clip, OPTIONAL)
    wrap("torch:compile", _compile, Feature.GPU_CODE)
    skip_code(_move_tensor.__code__)  # after a graph break, torch.compile would try to compile it
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator is found")


def is_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    return type(device) is int or (isinstance(device, str) and names_a_gpu(device))


def mapped(device: Any) -> Any:
    """Returns the core's device for any GPU, and in an estimate also for a TPU. Any other device stays as it is."""
    if local_cores() and current().job.tracing and isinstance(device, str | torch.device):
        device = "cuda" if str(device).startswith(("xla", "tpu")) else device
    if not (is_gpu(device) and local_cores()):
        return device
    note(CUDA)
    return current().runtime.device()


def _with_mapped_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Maps the device among the arguments of `to`. It changes `kwargs`, and returns the new `args`."""
    if "device" in kwargs:
        kwargs["device"] = mapped(kwargs["device"])
    return (mapped(args[0]), *args[1:]) if args else args


def _create(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = mapped(kwargs["device"])
    kwargs.pop("pin_memory", None)
    return create(*args, **kwargs)


def _noise(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    noise = _create(create, *args, **kwargs)
    if not torch.compiler.is_compiling() and local_cores():
        current().state(Replicas).note_noise(noise)
    return noise


def _from_data(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensor = _create(create, *args, **kwargs)
    if "device" in kwargs and args and not torch.compiler.is_compiling() and getattr(args[0], "is_cpu", True):
        _note_upload(args[0], tensor)
    return tensor


def _move_tensor(move: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.nn.parameter.is_lazy(tensor):  # it gets its values on the host, and `mixing` then moves it
        return tensor
    if tensor.layout != torch.strided and is_gpu(args[0] if args else kwargs.get("device")) and local_cores():
        tensor = dense(tensor)
    args = _with_mapped_device(args, kwargs)
    moved = move(tensor, *args, **kwargs)
    if not torch.compiler.is_compiling() and tensor.is_cpu:
        _note_upload(tensor, moved)
    return moved


def _note_upload(source: Any, moved: Any) -> None:
    if local_cores() and (core := current()).runtime.is_on_device(moved) and not moved.requires_grad:
        core.state(Replicas).note_upload(source)
        core.runtime.uploaded(source, moved)


def _cuda(_: Any, value: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return value.to("cuda", **options)


def _pin(pin: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Pins nothing for the user's code. A loader's own thread asks only where the backend has pinned memory."""
    return tensor if is_users_code(sys._getframe(CALLER)) else pin(tensor, *args, **kwargs)


def _is_cuda_to_the_user(is_cuda: Any) -> property:
    """Makes `is_cuda` True on the TPU, for the user's code alone. A library that saw True would call a CUDA kernel."""

    def get(tensor: Any) -> bool:
        if local_cores() and is_users_code(sys._getframe(1)):
            return current().runtime.is_on_device(tensor)
        return bool(is_cuda.__get__(tensor))

    return property(get)


class _TensorType(type):
    """Stands in for `torch.cuda.FloatTensor` and its like, which older code calls, and passes to `Tensor.type`."""

    dtype: Any
    on_the_host: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.on_the_host(*args, **kwargs).to("cuda")

    def __instancecheck__(cls, value: Any) -> bool:
        return bool(local_cores()) and current().runtime.is_on_device(value) and value.dtype == cls.dtype


def _tensor_type(original: Any) -> type:
    known = {"dtype": original.dtype, "on_the_host": getattr(torch, original.__name__), "__module__": "torch.cuda"}
    return _TensorType(original.__name__, (), known)


def _convert(convert: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    kind = args[0] if args else kwargs.get("dtype")
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."))
    return tensor.to("cuda", kind.dtype) if isinstance(kind, _TensorType) else convert(tensor, *args, **kwargs)


def _keep_parameters(model: Any, target: Any) -> None:
    """Moves the parameters in place, as a GPU does, so that the model's optimizer may be built first."""
    if not local_cores() or target is None or target.type not in ("cpu", current().runtime.device_type):
        return
    if current().job.mode == "single" or CUDA in current().state(Adaptations):
        swap_parameters(model, target)


def _move_model(move: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    args = _with_mapped_device(args, kwargs)
    _keep_parameters(model, torch._C._nn._parse_to(*args, **kwargs)[0])
    return move(model, *args, **kwargs)


def _model_to_cpu(move: Callable[[Any], Any], model: Any) -> Any:
    _keep_parameters(model, torch.device("cpu"))
    return move(model)


def _default_device(initialize: Callable[..., None], context: Any, device: Any) -> None:
    initialize(context, mapped(device))


def _generator_on_the_host(original: Any) -> type:
    """Returns a `Generator` class that falls back on the CPU.

    XLA has no generators. An operation that is given the host's draws there, and moves the result.
    """

    class AnyGenerator(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            device = torch.device(mapped(device))
            return original("cpu" if device.type == "xla" else device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    return cast(type, AnyGenerator("Generator", (original,), {"__module__": "torch", "__doc__": original.__doc__}))


def _pass_through(
    _: Any, wrapper: Any, module: Any, device_ids: Any = None, *__: Any, dim: int = 0, **___: Any
) -> None:
    """Builds a `DataParallel` that only calls its module. A saved state keeps the prefix `module.`."""
    torch.nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids, wrapper.dim = module, [], dim
    if local_cores():
        note("`DataParallel` only calls its model")
        module.to("cuda")  # as it does on one GPU


def unfuse(group: dict[str, Any]) -> None:
    if group.get("fused") and any(map(current().runtime.is_on_device, group["params"])):
        note("`fused=True` is left to the TPU's compiler")
        group["fused"] = False


def _add_unfused(add: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    add(optimizer, *args, **kwargs)
    if local_cores():
        unfuse(optimizer.param_groups[-1])


def _clip(clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("foreach", None)
    return clip(*args, **kwargs)


def _compile(compile: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Skips compiling for a GPU. The result has the same form, so a saved state keeps the prefix `_orig_mod.`."""
    if not local_cores() or options.get("disable") or options.get("backend") not in _GPU_COMPILERS:
        return compile(model, **options)
    if model is None:
        return functools.partial(_compile, compile, **options)
    note("`torch.compile` is left to the TPU's compiler")
    return torch.compiler.disable(model)
