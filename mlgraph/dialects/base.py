"""What the ops of all four dialects share: quick construction and one textual form.

    %sum = mlg_tensor.reduce(%x) {kind = "sum", axes = [1]} : f32[4] loc("a.mlg":3:9)

Regions follow the types, each as `do (%argument: type, ...) { ... }`.
"""

from __future__ import annotations

from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp, StringAttr, UnknownLoc
from xdsl.ir import (
    Attribute,
    Block,
    BlockArgument,
    IRNode,
    Operation,
    OpResult,
    Region,
    SSAValue,
    SSAValues,
    Use,
)
from xdsl.irdl import BaseAttr, IRDLOperation, operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import OpTrait, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.types import AnyValue, Short, parse_short_type, short_type

T = TypeVar("T", bound=Attribute)


class Symbol(SymbolOpInterface):
    """An op that xDSL's `SymbolTable` finds by its `symbol` property."""

    def get_sym_attr_name(self, op: Operation) -> StringAttr | None:
        symbol = op.properties.get("symbol")
        return StringAttr(symbol.data) if isinstance(symbol, Text) else None


class ModuleMember(OpTrait, ABC):
    """An op that stands directly in a module, and has rules to keep with the other members."""

    @abstractmethod
    def verify_members(self, module: ModuleOp) -> None: ...


class _OpMeta(ABCMeta):
    # Passes test ops' classes all the time, and ABCMeta's own test is a slow one, for virtual subclasses.
    __instancecheck__ = type.__instancecheck__


class _Result(OpResult[Any]):
    # Identity, as in xDSL. It writes these in Python, and a compilation calls them millions of times.
    __hash__, __eq__ = object.__hash__, object.__eq__


class Op(IRDLOperation, metaclass=_OpMeta):
    __hash__, __eq__ = object.__hash__, object.__eq__

    if TYPE_CHECKING:
        results: SSAValues[OpResult[Any]]
        verify_own_rules: ClassVar[Callable[[Any], None]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.verify_own_rules = cls.verify_  # as written, before xDSL adds the slow check of its definition

    def define(
        self,
        operands: Sequence[AnyValue] = (),
        types: Sequence[Attribute] = (),
        blocks: Sequence[Block] = (),
        **properties: Attribute | None,
    ) -> None:
        """Initialise the op, at a fraction of the cost of IRDL's own constructor."""
        self._operands = SSAValues(operands)
        uses = []
        for number, operand in enumerate(self._operands):
            operand.add_use(use := Use(self, number))
            uses.append(use)
        self._operand_uses = tuple(uses)
        self.results = SSAValues([_Result(type_, self, number) for number, type_ in enumerate(types)])
        self.properties = {name: value for name, value in properties.items() if value is not None}
        self.attributes, self.location = {}, UNKNOWN_LOC
        for block in blocks:
            self.add_region(Region(block))

    def __post_init__(self) -> None:
        """No property has a default, so there is nothing to fill in."""

    @property
    def inputs(self) -> tuple[AnyValue, ...]:
        return self._operands

    @property
    def outputs(self) -> tuple[AnyValue, ...]:
        return self.results

    @property
    def value(self) -> AnyValue:
        """The only result."""
        return self.results[0]

    @property
    def blocks(self) -> list[Block]:
        return [region.block for region in self.regions] if self.regions else []

    @property
    def block(self) -> Block:
        """The block of the first region."""
        return self.regions[0].block

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise VerifyException(message)

    def verify(self, verify_nested_ops: bool = True) -> None:
        """xDSL's way in. It sees one op at a time, so a module's first member checks the whole."""
        module, member = self.parent_op(), self.get_trait(ModuleMember)
        follows_member = isinstance(self.prev_op, Op) and self.prev_op.has_trait(ModuleMember)
        if verify_nested_ops and member and not follows_member and isinstance(module, ModuleOp):
            member.verify_members(module)
        super().verify(verify_nested_ops)

    def is_structurally_equivalent(self, other: IRNode, context: dict[Any, Any] | None = None) -> bool:
        """xDSL leaves out the results' types, so its `cse` would merge loops that differ only in a cast."""
        same_types = isinstance(other, Operation) and self.result_types == other.result_types
        return same_types and super().is_structurally_equivalent(other, context)

    def print(self, printer: Printer) -> None:
        self.print_operands(printer)
        shown = [
            f"{name} = {value.short() if isinstance(value, Short) else value}"
            for name in self.get_irdl_definition().properties
            if (value := self.properties.get(name)) is not None and name not in self.INLINE_PROPERTIES
        ]
        if shown:
            printer.print_string(f" {{{', '.join(shown)}}}")
        printer.print_op_attributes(self.attributes, print_keyword=True)
        if self.results:
            printer.print_string(" : " + ", ".join(short_type(each.type) for each in self.results))
        for region in self.regions:
            _print_region(printer, region)
        if not printer.print_debuginfo and not isinstance(self.location, UnknownLoc):
            printer.print_string(" ")
            printer.print_attribute(self.location)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        definition = cls.get_irdl_definition()
        operands, properties = cls.parse_operands(parser)

        def parse_property() -> None:
            name = parser.parse_identifier()
            if name not in definition.properties:
                parser.raise_error(f"{cls.name} has no property '{name}'")
            parser.parse_punctuation("=")
            kind = cast(BaseAttr[Any], definition.properties[name].constr).attr
            short = issubclass(kind, Short)
            properties[name] = kind(kind.parse_short(parser)) if short else parser.parse_attribute()

        parser.parse_optional_comma_separated_list(parser.Delimiter.BRACES, parse_property)
        extra = parser.parse_optional_attr_dict_with_keyword()
        types = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_short_type(parser))
        return cls.create(
            operands=operands,
            result_types=types,
            properties=properties,
            attributes=extra.data if extra else {},
            regions=[_parse_region(parser) for _ in definition.regions],
        )

    INLINE_PROPERTIES: ClassVar[tuple[str, ...]] = ()  # those that `print_operands` shows

    def print_operands(self, printer: Printer) -> None:
        if self.inputs:
            printer.print_operands(self.inputs)

    @classmethod
    def parse_operands(cls, parser: Parser) -> tuple[list[AnyValue], dict[str, Attribute]]:
        parse = partial(parse_operand, parser)
        operands = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parse)
        return operands or [], {}


def operand_of(kind: type[T]) -> SSAValue[T]:
    """Declares an operand, as xDSL's `operand_def` does, and tells the type checker its type."""
    return cast("SSAValue[T]", operand_def(kind))


def parse_operand(parser: Parser) -> AnyValue:
    """Our form gives no type for an operand, so its definition must come first."""
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        message = f"%{operand.operand_name} is used before its definition, or outside its scope"
        parser.raise_error(message, operand.span)
    return values[operand.index]


def ops_of(block: Block) -> list[Op]:
    """A snapshot of the block's ops, safe to edit the block under."""
    ops: list[Any] = []
    op = block.first_op
    while op is not None:  # xDSL's iterator makes two calls for each op
        ops.append(op)
        op = op._next_op
    return ops


def nested_ops(block: Block, closed: type[Op] | tuple[()] = ()) -> Iterator[Op]:
    """Every op in the block, each before those in its regions. A `closed` op's regions are left out."""
    pending = ops_of(block)[::-1]  # a stack, since nested generators would cost each op its depth
    while pending:
        yield (op := pending.pop())
        if op.regions and not isinstance(op, closed):
            for region in reversed(op.regions):
                pending += reversed(ops_of(region.block))


def arguments_of(block: Block) -> tuple[BlockArgument[Any], ...]:
    return block.args


def add_argument(block: Block, type_: T, position: int | None = None) -> SSAValue[T]:
    """A new argument, which is the last unless a position is given."""
    return cast("SSAValue[T]", block.insert_arg(type_, len(block.args) if position is None else position))


def position_of(value: AnyValue) -> int:
    """Its number among its op's results, or among its block's arguments."""
    return cast("OpResult | BlockArgument", value).index


def clone(op: Op, values: dict[AnyValue, AnyValue]) -> Op:
    """A copy that takes what `values` maps the operands to. Its results are added to `values`."""
    if op.regions or not isinstance(op, Op):
        return op.clone(values)
    copy = type(op).__new__(type(op))
    copy.define([values.get(each, each) for each in op.inputs], [each.type for each in op.results])
    copy.properties, copy.attributes, copy.location = op.properties.copy(), op.attributes.copy(), op.location
    values.update(zip(op.results, copy.results))
    return copy


def captures(blocks: Iterable[Block]) -> list[AnyValue]:
    """The values that these blocks use and do not define, in order of first use."""
    defined: set[AnyValue] = set()
    used: dict[AnyValue, None] = {}
    for block in blocks:
        defined.update(block.args)
        for op in nested_ops(block):
            used.update((operand, None) for operand in op.inputs if operand not in defined)
            defined.update(op.results)
            for region in op.regions:
                defined.update(region.block.args)
    return list(used)


def block_of(value: AnyValue) -> Block | None:
    owner = value.owner
    return owner if isinstance(owner, Block) else owner.parent


def erase(op: Operation) -> None:
    """Remove an op whose results are no longer needed."""
    op.detach()
    op.drop_all_references()


def replace(op: Operation, values: Sequence[AnyValue]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    erase(op)


def _print_region(printer: Printer, region: Region) -> None:
    def print_argument(argument: AnyValue) -> None:
        printer.print_ssa_value(argument)
        printer.print_string(f": {short_type(argument.type)}")

    printer.print_string(" do (")
    printer.print_list(region.block.args, print_argument)
    printer.print_string(") ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def _parse_region(parser: Parser) -> Region:
    def parse_argument() -> Parser.Argument:
        argument = parser.parse_argument(expect_type=False)
        parser.parse_punctuation(":")
        return argument.resolve(parse_short_type(parser))

    parser.parse_keyword("do")
    region = parser.parse_region(parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument))
    if region.first_block is None:
        region.add_block(Block())
    return region
