"""One function as the text of LLVM's intermediate language. llvmlite's builder takes six times as long."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple


class Operand(NamedTuple):
    type: str
    name: str  # of a register, or a constant

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def i32(number: int) -> Operand:
    return Operand("i32", str(number))


def i64(number: int) -> Operand:
    return Operand("i64", str(number))


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


class Function:
    """Instructions go to the end of the current block. It returns nothing."""

    def __init__(self, name: str, *types: str) -> None:
        self._name = name
        self._numbers = count()
        self._blocks: dict[str, list[str]] = {}
        self._slots: list[str] = []
        self._declarations: dict[str, str] = {}
        self.arguments = [self._register(kind) for kind in types]
        self.block = self.new_block()

    def _register(self, kind: str) -> Operand:
        return Operand(kind, f"%v{next(self._numbers)}")

    def new_block(self) -> str:
        label = f"b{len(self._blocks)}"
        self._blocks[label] = []
        return label

    def do(self, instruction: str) -> None:
        self._blocks[self.block].append(instruction)

    def value(self, kind: str, instruction: str) -> Operand:
        result = self._register(kind)
        self.do(f"{result.name} = {instruction}")
        return result

    def binary(self, instruction: str, a: Operand, b: Operand, kind: str | None = None) -> Operand:
        """The result has the operands' type, unless another is given."""
        return self.value(kind or a.type, f"{instruction} {a}, {b.name}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.value(a.type, f"select {condition}, {a}, {b}")

    def convert(self, instruction: str, x: Operand, kind: str) -> Operand:
        return x if x.type == kind else self.value(kind, f"{instruction} {x} to {kind}")

    def item(self, kind: str, base: Operand, index: Operand, result: str = "ptr") -> Operand:
        """Its address in an array of that type."""
        return self.value(result, f"getelementptr {kind}, {base}, {index}")

    def load(self, kind: str, address: Operand, *attributes: str) -> Operand:
        return self.value(kind, f"load {_listed((kind, address, *attributes))}")

    def store(self, value: Operand, address: Operand, *attributes: str) -> None:
        self.do(f"store {_listed((value, address, *attributes))}")

    def variable(self, first: Operand) -> Operand:
        """A stack slot, in the entry block so that LLVM makes it a register."""
        slot = self._register("ptr")
        self._slots.append(f"{slot.name} = alloca {first.type}")
        self.store(first, slot)
        return slot

    def _declared_call(self, name: str, kind: str, arguments: tuple[Operand, ...]) -> str:
        self._declarations[name] = f"declare {kind} @llvm.{name}({_listed(a.type for a in arguments)})"
        return f"call {kind} @llvm.{name}({_listed(arguments)})"

    def intrinsic(self, name: str, kind: str, *arguments: Operand) -> Operand:
        return self.value(kind, self._declared_call(name, kind, arguments))

    def do_intrinsic(self, name: str, *arguments: Operand) -> None:
        self.do(self._declared_call(name, "void", arguments))

    def jump(self, block: str) -> None:
        self.do(f"br label %{block}")

    def _branch(self, condition: Operand, taken: str, otherwise: str) -> None:
        self.do(f"br {condition}, label %{taken}, label %{otherwise}")
        self.block = taken

    @contextmanager
    def when(self, condition: Operand, then: str | None = None) -> Iterator[None]:
        """Where the condition holds, go through the body, and on to the block `then` if one is given."""
        body = self.new_block()
        after = self.new_block()
        self._branch(condition, body, after)
        yield
        self.jump(then or after)
        self.block = after

    @contextmanager
    def range(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Operand]:
        before = self.block
        test, body, after = (self.new_block() for _ in range(3))
        self.jump(test)
        self.block = test
        index = self._register("i64")
        self._branch(self.binary("icmp slt", index, stop, "i1"), body, after)
        yield index
        following = self.binary("add", index, i64(step))
        sources = f"[{start.name}, %{before}], [{following.name}, %{self.block}]"
        self._blocks[test].insert(0, f"{index.name} = phi i64 {sources}")
        self.jump(test)
        self.block = after

    def module(self) -> str:
        """The text of a module that holds it alone. It ends in the current block."""
        lines = [f'define void @"{self._name}"({_listed(self.arguments)}) nounwind {{']
        for number, (label, instructions) in enumerate(self._blocks.items()):
            lines += [f"{label}:", *(self._slots if number == 0 else []), *instructions]
            if label == self.block:
                lines.append("ret void")
        return "\n".join([*lines, "}", *self._declarations.values()])
