"""Recognises an error whose words we have never seen, by its status code or the kind of check that has failed."""

from tpu_magic.diagnosis.rule import ON_XLA, Rule

RULES = [
    Rule(
        "hbm-oom",
        """resource_exhausted:
        resource exhausted:""",
        beside=ON_XLA,
        unless="quota|grpc|message larger",
    ),
    Rule(
        "xla-limitation",
        """unimplemented:
        torch_xla/csrc*not supported
        torch_xla/csrc*unsupported
        torch_xla/csrc*not implemented
        torch_xla/csrc*not yet""",
        beside=ON_XLA,
        unless="runstep",
    ),
    Rule("xla-limitation", "notimplementederror", frame="torch_xla/|torch_tpu/|pallas|_tpu.py|tpu_|/tpu"),
    Rule(
        "user-error",
        """invalid_argument:
        invalid argument:""",
        beside=ON_XLA,
        unless="initialization failed|errno",
        cause="XLA refuses an operation's shapes or types. It finds that late, so the line shown may be innocent.",
        fix="run one batch on the CPU, where torch names the line; or set `XLA_USE_EAGER_DEBUG_MODE=1`.",
    ),
    Rule(
        "legacy-xrt",
        """method "runstep" not implemented
        xrt_computation_client.cc*check failed""",
        unless="aborted|internal|rendezvous|mesh master|mesh_service|socket closed|connection reset",
    ),
    Rule(
        "xla-limitation",
        """error while lowering
        torch_xla/csrc/*check failed
        torch_xla/csrc/*internal assert""",
        unless="csrc/runtime|xla_client|computation_client|graph_executor|csrc/tensor.cpp|python_bindings",
        cause="torch_xla cannot translate an operation with these shapes, types or arguments.",
        fix="run one batch on the CPU. If that works, write the operation in another way, or do it on the CPU.",
    ),
    Rule(
        "device-error",
        "tpu initialization failed",
        cause="The runtime could not start the chips.",
        fix="run `%tpu_doctor`, and then `%tpu_reset`. If that does not help, restart the machine.",
    ),
    Rule(
        "device-error",
        """internal:
        data_loss:
        aborted:
        unavailable:
        deadline_exceeded:
        failed_precondition:
        failed precondition:
        ret_check failure
        check failed
        non-ok-status
        bad statusor access""",
        beside=ON_XLA,
        unless="rendezvous|mesh master|mesh_service|socket closed|connection reset|python error|warning|: w |: i ",
    ),
]
