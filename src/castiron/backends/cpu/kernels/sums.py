"""Sums over rows. Blocks of a fixed size are summed in parallel and then in order, so threads change no bit."""

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.row_program import RowProgram
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import F32, Variable, ceil_div, first_lanes, fma, loop, minimum, vectors
from castiron.ir import dtypes
from castiron.ir.dims import fixed, round_up
from castiron.ir.graph import Node, Result
from castiron.ir.schedule import Kernel
from castiron.primitives import AddRows, Map

_BLOCK_ROWS, _BLOCK_VALUES = 64, 16384


def sum_row_blocks(frame: Frame) -> None:
    (node,), (partials,) = frame.kernel.nodes, frame.kernel.scratch
    assert isinstance(node.op, AddRows)
    terms, lanes = Node(Map(node.op.formula), node.inputs[1:], node.outputs), frame.isa.lanes
    rows, width = frame.length(node.inputs[-1]), frame.forms[node.inputs[-1]].width
    for block in frame.tasks(ceil_div(rows, _BLOCK_ROWS)):
        for column in loop(0, width, lanes):
            frame.store(partials, block, column, (F32 * lanes)(0))
        for row in loop(block * _BLOCK_ROWS, minimum((block + 1) * _BLOCK_ROWS, rows)):
            program = RowProgram(frame, [terms], row)
            for piece in program.pieces(0, width, width):
                total = frame.load(partials, block, piece.column, piece.mask) + program.value(
                    node.outputs[0], piece, {}
                )
                frame.store(partials, block, piece.column, total, piece.mask)


def add_row_blocks(frame: Frame) -> None:
    (totals, *_, terms), (partials,) = frame.kernel.nodes[0].inputs, frame.kernel.scratch
    for _ in frame.tasks(1):
        for column, mask in vectors(frame.forms[totals].width, frame.isa.lanes):
            total = Variable(frame.load(totals, 0, column, mask))
            for block in loop(frame.length(partials)):
                for start in loop(0, frame.forms[terms].width, frame.forms[totals].width):
                    total.value += frame.load(partials, block, start + column, mask)
            frame.store(totals, 0, column, total.value, mask)


def sum_square_blocks(frame: Frame) -> None:
    (_, values), (partials,), lanes = frame.kernel.nodes[0].inputs, frame.kernel.scratch, frame.isa.lanes
    count = frame.rows(values) * frame.forms[values].width
    for block in frame.tasks(frame.length(partials)):
        sums, stop = [Variable((F32 * lanes)(0)) for _ in range(2)], minimum((block + 1) * _BLOCK_VALUES, count)
        for first in loop(block * _BLOCK_VALUES, stop, len(sums) * lanes):
            for index, total in enumerate(sums):
                x = (frame[values] + first + index * lanes).load(
                    lanes, first_lanes(stop - first - index * lanes, lanes)
                )
                total.value = fma(x, x, total.value)
        frame[partials][block] = (sums[0].value + sums[1].value).sum()


def add_square_blocks(frame: Frame) -> None:
    (total, _), (partials,) = frame.kernel.nodes[0].inputs, frame.kernel.scratch
    for _ in frame.tasks(1):
        sums = Variable((F32 * frame.isa.lanes)(0))
        for first, mask in vectors(frame.forms[partials].width, frame.isa.lanes):
            sums.value += frame.load(partials, 0, first, mask)
        frame[total][0] += sums.value.sum()


def _row_partials(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    rows, width = specs[kernel.nodes[0].inputs[-1]].shape
    return {
        "partials": Result(((rows + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS, round_up(fixed(width), isa.lanes)), dtypes.F32)
    }


def _square_partials(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    return {"partials": Result((-(-specs[kernel.nodes[0].inputs[1]].nbytes({}) // (4 * _BLOCK_VALUES)),), dtypes.F32)}


ADD_ROWS = Skeleton((sum_row_blocks, add_row_blocks), _row_partials)
ADD_SQUARES = Skeleton((sum_square_blocks, add_square_blocks), _square_partials)
