"""Recognises code that is right on a CPU or GPU, and that XLA cannot run. The fix is to write it another way."""

from tpu_magic.diagnosis.rule import ON_XLA, Rule

RULES = [
    Rule(
        "xla-limitation",
        "is not an xla tensor: xla",
        cause="The tensor is on the device, but inside a wrapper that this operation cannot open.",
        fix="run that operation outside `torch.compile`, `vmap` and the like, or on a `.clone()`.",
    ),
    Rule(
        "xla-limitation",
        "mix of layout constrained and unconstrained",
        cause="One graph has collectives with and without a pinned layout.",
        fix="pass the same `pin_layout` to every `xm.all_reduce`, `xm.all_gather` and `xm.optimizer_step` of a step. "
        "Beside DistributedDataParallel or torch.distributed, that is `pin_layout=False`.",
    ),
    Rule(
        "xla-limitation",
        """runtimeerror: unknown device
        must be cpu tensor
        tpu:*: unknown device
        must be a cpu tensor
        must be cuda tensor
        must be a cuda tensor
        cannot import name 'nvcc'
        no such file or directory: 'nvidia-smi'
        pointer argument*cannot be accessed from triton""",
        beside=ON_XLA,
        cause="An extension or a scripted function knows only the CPU and NVIDIA GPUs.",
        fix="turn it off, so that the library uses plain torch operations; or run that part on the CPU.",
    ),
    Rule(
        "xla-limitation",
        "module 'torch' has no attribute 'xla'",
        cause="torch looks for a module `torch.xla`, as its gradient checkpointing does, and there is none.",
        fix="use `torch_xla.utils.checkpoint.checkpoint`, or train under `%%tpu_train`, which adds the module. "
        "With a Trainer, turn `gradient_checkpointing` off; under FSDP, set `xla_fsdp_grad_ckpt`.",
    ),
    Rule(
        "xla-limitation",
        "xla currently does not support use_reentrant",
        fix="leave `use_reentrant=False` out of `torch_xla.utils.checkpoint.checkpoint`.",
    ),
    Rule(
        "xla-limitation",
        "cannot set version_counter for inference tensor",
        cause="Under `torch.inference_mode()`, XLA cannot take a view of a tensor, as every linear layer does.",
        fix="use `torch.no_grad()` instead. In Lightning, pass `inference_mode=False` to the Trainer.",
    ),
    Rule(
        "xla-limitation",
        """could not run 'aten::empty*from the 'xla' backend
        don't know how to restore data location*xla
        pytorch is not linked with support for xla devices""",
        cause="Tensors on the XLA device are wanted in a process without torch_xla, as when a file holds them.",
        fix="save with `xm.save`, which moves tensors to the CPU. Read an existing file with `torch.load(path, "
        'map_location="cpu")`, or import torch_xla first.',
    ),
    Rule(
        "xla-limitation",
        """access the data pointer on an invalid python storage
        xla tensors do not have storage
        cannot access data pointer of tensor that doesn't have storage
        cannot access storage of xla""",
        cause="The code asks for the address of a tensor's storage, as safetensors does, and one on the device has "
        "none.",
        fix="move the weights to the CPU before saving, or use `xm.save`. Under `%%tpu_train`, save in a later "
        "cell, where the model is on the CPU.",
    ),
    Rule(
        "xla-limitation",
        """not contain x64 element types
        element type c128 is not supported
        unimplemented*f64
        unimplemented*s64""",
        cause="A TPU emulates 64-bit types, and not for every operation.",
        fix="cast that operation's inputs to int32 or float32, or do it on the CPU.",
    ),
    Rule(
        "xla-limitation",
        """`fused=true` requires all the params
        fused adam*xla
        foreach=true is not supported with xla""",
        beside="xla",
        cause="Fused optimizers and `foreach` kernels do not run on XLA.",
        fix='leave out `fused=True` and `foreach=True`. With a Trainer, pass `optim="adamw_torch"`.',
    ),
    Rule(
        "xla-limitation",
        """dynamic dimension
        symbolic sizes/strides
        xlasymnodeimpl*not been implemented
        dynamic input tensor but static input shape
        unbounded dynami""",
        beside=ON_XLA,
        cause="A tensor's shape depends on its values, which few operations allow.",
        fix="keep shapes fixed, as with `torch.where(mask, x, 0)` for `x[mask]`, and unset `XLA_EXPERIMENTAL`.",
    ),
    Rule(
        "xla-limitation",
        "got unsupported scalartype bfloat16",
        beside=ON_XLA,
        cause="NumPy has no bfloat16.",
        fix="call `.float()` before `.numpy()`, and unset `XLA_USE_BF16`.",
    ),
    Rule(
        "xla-limitation",
        "spmd_partitioner_util*isscalarwithelementtype",
        cause="XLA cannot scatter from rows that are split unequally over the chips.",
        fix="make the number of rows that the line indexes a multiple of the number of chips, or use int32 indexes.",
    ),
    Rule(
        "xla-limitation",
        """sparsexla
        does not support sparse gradients""",
        beside="xla",
        cause="XLA has no sparse tensors.",
        fix="use dense ones: leave out `sparse=True`, or call `.to_dense()` on the CPU.",
    ),
    Rule(
        "xla-limitation",
        """arbitrary split sizes
        non-empty output_split_sizes
        pin_layout=true is not yet supported
        only global rendezvous is supported
        given * slice doesn't have a correct
        given slice length doesn't equal
        given slice isn't a range
        no backend type associated with device type xla""",
        cause="XLA's collectives do not take this form.",
        fix="use equal sizes and the group of all cores, or `pin_layout=False`; for objects, `tpu.gather`.",
    ),
    Rule(
        "xla-limitation",
        """only fp32 parameters are supported
        expects all parameters to have same""",
        frame="fsdp",
        cause="XLA's FSDP takes only parameters in float32 that are all frozen or all trained.",
        fix="load the model in float32 and set `compute_dtype`, or use FSDPv2.",
    ),
    Rule("xla-limitation", "backend='inductor') on tpu is experimental", fix="leave `backend` out of `torch.compile`."),
    Rule(
        "xla-limitation",
        """inductor*device xla
        backend='inductor' raised""",
        beside="xla",
        cause="torch.compile's default backend does not know XLA.",
        fix='pass `backend="openxla"`, or do without `torch.compile`.',
    ),
    Rule(
        "xla-limitation",
        "custom call to tpu_custom_call for host",
        fix="this kernel, such as that of attention, needs a real TPU. Rehearse with `TPU_MAGIC_CPU_PLUGIN=0`.",
    ),
    Rule(
        "xla-limitation",
        "is internal to torchtpu and can only be called",
        fix="use the function of `torch.accelerator` that the message names, or `tpu.device` and `tpu.world_size`.",
    ),
    Rule(
        "xla-limitation",
        "memoryinfo not supported for spmd",
        fix='ask for one chip, as in `xm.get_memory_info("TPU:0")`, or read the HBM on the dashboard.',
    ),
    Rule(
        "xla-limitation",
        """operator '*' is not implemented for tpu. please
        with arguments from the 'xla' backend
        with arguments from the 'autogradxla' backend
        lowering not implemented for node
        -> * conversion failed
        unimplemented backend xla
        unsupported builtin _xlac
        unable to resolve runtime symbol*xla
        not implemented*xla
        could not run*xla*backend
        node not supported:
        xla type not supported
        tensor type not supported
        unsupported xla type
        not implemented for type
        dlpack*only supports cpu
        unsupported*device*xla
        xla*is not*supported device
        is not supported on tpu
        not supported on xla
        not supported for xla
        not implemented for*xla
        unsupported hardware type
        mosaic failed to compile""",
    ),
    Rule(
        "xla-limitation",
        "do not currently support iterabledataset\ntpu:*has no len()",
        cause="The loader for the device asks the dataset for its length.",
        fix="give the dataset a `__len__`, or use `tpu.loader(stream, batch_size, steps=N)`.",
    ),
    Rule(
        "xla-limitation",
        "rendezvous*received message larger than max",
        cause="This rendezvous carries only a few megabytes.",
        fix="gather each batch as it comes, or use `tpu.gather` or `tpu.predict`.",
    ),
    Rule(
        "xla-limitation",
        "computation requires more parameters",
        cause="One graph has more inputs than the chip takes.",
        fix="cut it in parts with `torch_xla.sync()`, and end every step with one.",
    ),
]
