"""Compiles Jinja's expressions into the board's nodes."""

from functools import reduce

from jinja2 import Undefined, nodes

from .template_filters import apply
from .template_nodes import NONE, LoopField, Node, Op, UnsupportedError, builtin, constant, node
from .template_scopes import Scope, undefined

_OPERATORS = ("+", "-", "*", "/", "//", "%")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">="}

_INDEX0, _LENGTH, _LAST, _PREVIOUS, _NEXT = (node(Op.LOOP, field) for field in LoopField)
_LOOP_FIELDS = {
    "first": builtin("==", _INDEX0, 0),
    "index": builtin("+", _INDEX0, 1),
    "index0": _INDEX0,
    "last": _LAST,
    "length": _LENGTH,
    "nextitem": _NEXT,
    "previtem": _PREVIOUS,
    "revindex": builtin("-", _LENGTH, _INDEX0),
    "revindex0": builtin("-", builtin("-", _LENGTH, _INDEX0), 1),
}


def expression(tree: nodes.Node | None, scope: Scope, block: Node = NONE) -> Node:
    """`block` is the subject of a filter that has none, as in {% filter trim %}."""

    def part(child: nodes.Node | None) -> Node:
        return expression(child, scope)

    match tree:
        case None:
            return block
        case nodes.Const(value=value) | nodes.TemplateData(data=value):
            return constant(value)
        case nodes.Name():
            return scope.load(tree.name)
        case nodes.List() | nodes.Tuple():
            kind = Op.LIST if isinstance(tree, nodes.List) else Op.TUPLE
            return node(kind, *map(part, tree.items))
        case nodes.Dict():
            return node(Op.DICT, *(part(x) for pair in tree.items for x in (pair.key, pair.value)))
        case nodes.And() | nodes.Or():
            kind = Op.AND if isinstance(tree, nodes.And) else Op.OR
            return node(kind, part(tree.left), part(tree.right))
        case nodes.Not() | nodes.Neg():
            return builtin("not" if isinstance(tree, nodes.Not) else "negate", part(tree.node))
        case nodes.Mod(left=nodes.Const(value=str())):
            raise UnsupportedError("formatting with `%`")
        case nodes.BinExpr() if tree.operator in _OPERATORS:
            return builtin(tree.operator, part(tree.left), part(tree.right))
        case nodes.BinExpr() | nodes.UnaryExpr():
            raise UnsupportedError(f"the operator `{tree.operator}`")
        case nodes.Concat():
            return reduce(lambda left, right: builtin("~", left, right), map(part, tree.nodes))
        case nodes.Compare():
            return _compare(part(tree.expr), tree.ops, scope)
        case nodes.CondExpr():
            otherwise = part(tree.expr2) if tree.expr2 else undefined("an `if` without `else`")
            return node(Op.IF, part(tree.test), part(tree.expr1), otherwise)
        case nodes.Getitem(arg=nodes.Slice() as bounds):
            return builtin("slice", *map(part, (tree.node, bounds.start, bounds.stop, bounds.step)))
        case nodes.Getitem():
            return builtin("[]", part(tree.node), part(tree.arg))
        case nodes.Getattr():
            return _attribute(tree, scope)
        case nodes.Filter() | nodes.Test():
            listed, named = _arguments(tree, scope)
            subject = expression(tree.node, scope, block)
            return apply(type(tree).__name__.lower(), tree.name, [subject, *listed], named)
        case nodes.Call():
            return _call(tree, scope)
    raise UnsupportedError(f"Jinja's {type(tree).__name__}")


def _compare(left: Node, operands: list[nodes.Operand], scope: Scope) -> Node:
    sign, right = operands[0].op, expression(operands[0].expr, scope)
    if len(operands) > 1:
        right = node(Op.STORE, slot := scope.new_slot(), right)
    result = builtin(_COMPARISONS.get(sign, "in"), left, right)
    result = builtin("not", result) if sign == "notin" else result
    if len(operands) == 1:
        return result
    return node(Op.AND, result, _compare(node(Op.LOAD, slot, NONE), operands[1:], scope))


def _attribute(tree: nodes.Getattr, scope: Scope) -> Node:
    name = tree.attr
    if isinstance(tree.node, nodes.Name) and tree.node.name == "loop" and scope.loop:
        # Under a condition, Jinja's neighbours are tuples that it packs anew.
        is_repacked = scope.loop.test and isinstance(scope.loop.target, nodes.Tuple)
        if name not in _LOOP_FIELDS or (is_repacked and name.endswith("item")):
            raise UnsupportedError(f"`loop.{name}`")
        return _LOOP_FIELDS[name]
    if name.startswith("_") and (hasattr(dict, name) or name in dir(Undefined)):
        raise UnsupportedError(f"the attribute `{name}`")
    lookup = "dict attribute" if name in dir(dict) else "[]"
    return builtin(lookup, expression(tree.node, scope), name)


def _arguments(
    tree: nodes.Call | nodes.Filter | nodes.Test, scope: Scope
) -> tuple[list[Node], dict[str, Node]]:
    if tree.dyn_args or tree.dyn_kwargs:
        raise UnsupportedError("arguments unpacked with `*` or `**`")
    named = {str(keyword.key): expression(keyword.value, scope) for keyword in tree.kwargs}
    return [expression(argument, scope) for argument in tree.args], named


def _call(tree: nodes.Call, scope: Scope) -> Node:
    listed, named = _arguments(tree, scope)
    if isinstance(tree.node, nodes.Getattr):
        return apply("method", tree.node.attr, [expression(tree.node.node, scope), *listed], named)
    pairs = (each for name, value in named.items() for each in (constant(name), value))
    arguments = node(Op.TUPLE, *listed), node(Op.DICT, *pairs)
    return node(Op.CALL, expression(tree.node, scope), *arguments)
