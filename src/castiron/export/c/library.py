"""Puts the kernels, the driver, the exported functions and the tables of offsets in one object file."""

from castiron.backends.cpu import driver, jit
from castiron.backends.cpu.isa import Isa, host_target, least_target
from castiron.backends.cpu.llvm import I64, Module
from castiron.export.c.feeding import define_feeding
from castiron.export.c.handle import DISMISS, RUN, WORKER, Exports
from castiron.export.c.launches import Launches
from castiron.export.c.layout import Layout
from castiron.export.c.lifetime import Lifetime, routine_name
from castiron.export.c.offsets import Offsets
from castiron.export.c.training import Training

_DRIVER = {RUN: driver.trace_run, WORKER: driver.trace_worker, DISMISS: driver.trace_dismiss}


def compile_library(layout: Layout, offsets: Offsets, isa: Isa, prefix: str, export_id: int, seed: int) -> bytes:
    """Only the kernels use the instruction set, so the rest can say on any CPU that it is missing."""
    host, target, launches = host_target(), least_target(isa), Launches(layout)
    module = Module(features=target.features, tuning=host.cpu if isa == host.isa else "generic")
    for routine, number in launches.routines.items():
        routine.trace(module, routine_name(number), isa)
    module.use_baseline()
    for name, trace in _DRIVER.items():
        trace(module, name, isa)

    exports = Exports(module, prefix, layout, launches)
    Lifetime(exports, isa, export_id).define()
    define_feeding(exports)
    tables = {"globals": offsets.globals.values, "layers": offsets.layers.values}
    if layout.training:
        Training(exports, layout.training, seed).define()
        tables |= {"global_gradients": offsets.globals.gradients, "layer_gradients": offsets.layers.gradients}
    for name, rows in tables.items():
        module.constant(f"{prefix}_{name}", str(I64), [str(I64(offset)) for row in rows for offset in row])
    return jit.compile_object(module, target._replace(features=""), exported=f"{prefix}_")
