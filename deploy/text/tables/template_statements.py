"""Compiles Jinja's statements into the board's nodes."""

from collections.abc import Iterable

from jinja2 import nodes

from .template_expressions import expression
from .template_nodes import ARGUMENT, NONE, Node, Op, UnsupportedError, builtin, constant, node
from .template_scopes import Scope, undefined


def compile_tree(tree: nodes.Template) -> tuple[Node, int]:
    """Returns the template's root, and how many slots it needs."""
    scope = Scope(tree)
    return _entered(tree.body, scope), scope.new_slot()


def _block(statements: Iterable[Node]) -> Node:
    flat = [x for each in statements for x in (each.operands if each.op == Op.BLOCK else [each])]
    return flat[0] if len(flat) == 1 and isinstance(flat[0], Node) else node(Op.BLOCK, *flat)


def _body(trees: Iterable[nodes.Node], scope: Scope) -> Node:
    return _block([_located(tree, scope) for tree in trees])


def _entered(trees: Iterable[nodes.Node], scope: Scope, *first: Node) -> Node:
    return _block([*scope.entry(), *first, _body(trees, scope)])


def _located(tree: nodes.Node, scope: Scope) -> Node:
    try:
        return _statement(tree, scope)
    except UnsupportedError as error:
        error.line = error.line or tree.lineno
        raise


def _statement(tree: nodes.Node, scope: Scope) -> Node:
    match tree:
        case nodes.Output():
            return _body(tree.nodes, scope)
        case nodes.Expr():
            return node(Op.WRITE, expression(tree, scope))
        case nodes.If():
            branches = [
                (expression(x.test, scope), _body(x.body, scope)) for x in [tree, *tree.elif_]
            ]
            return node(Op.IF, *(x for pair in branches for x in pair), _body(tree.else_, scope))
        case nodes.For(recursive=False):
            return _for(tree, scope)
        case nodes.Break() | nodes.Continue():
            return node(Op.BREAK if isinstance(tree, nodes.Break) else Op.CONTINUE)
        case nodes.Assign():
            return _assign(tree.target, expression(tree.node, scope), scope)
        case nodes.AssignBlock():
            capture, text = _captured(tree, scope)
            return _block([capture, _assign(tree.target, text, scope)])
        case nodes.FilterBlock():
            capture, text = _captured(tree, scope)
            # Jinja writes the result only if it is a string, and so does a join.
            as_it_is = node(Op.LAMBDA, ARGUMENT, NONE)
            checked = builtin("join", "", node(Op.TUPLE, text), as_it_is)
            return _block([capture, node(Op.WRITE, checked)])
        case nodes.Scope():
            return _entered(tree.body, Scope(tree, scope))
        case nodes.With():
            inner, pairs = Scope(tree, scope), zip(tree.targets, tree.values, strict=True)
            starts = [_assign(target, expression(x, scope), inner) for target, x in pairs]
            return _entered(tree.body, inner, *starts)
        case nodes.Macro() if scope.parent is None:
            return node(Op.STORE, scope.slot(tree.name), _macro(tree, scope))
        case nodes.Macro():
            raise UnsupportedError("a macro that is defined in a loop, a block or another macro")
        case nodes.For():
            raise UnsupportedError("a recursive loop")
    raise UnsupportedError(f"Jinja's {type(tree).__name__} statement")


def _assign(target: nodes.Node, value: Node, scope: Scope) -> Node:
    match target:
        case nodes.Name():
            return node(Op.STORE, scope.slot(target.name), value)
        case nodes.NSRef():
            return builtin("set field", scope.load(target.name), target.attr, value)
        case nodes.Tuple():
            slot = scope.new_slot()
            unpacked = node(Op.STORE, slot, builtin("unpack", value, len(target.items)))
            items = (builtin("[]", node(Op.LOAD, slot, NONE), i) for i in range(len(target.items)))
            pairs = zip(target.items, items, strict=True)
            return _block([unpacked, *(_assign(each, item, scope) for each, item in pairs)])
    raise UnsupportedError(f"an assignment to Jinja's {type(target).__name__}")


def _captured(tree: nodes.AssignBlock | nodes.FilterBlock, scope: Scope) -> tuple[Node, Node]:
    """Returns the statement that runs a block, and the expression for its filtered text."""
    inner, slot = Scope(tree, scope), scope.new_slot()
    capture = node(Op.CAPTURE, slot, _entered(tree.body, inner))
    return capture, expression(tree.filter, inner, node(Op.LOAD, slot, NONE))


def _for(tree: nodes.For, scope: Scope) -> Node:
    slot, condition, otherwise = scope.new_slot(), NONE, NONE
    item = node(Op.LOAD, slot, NONE)
    inner = Scope(tree, scope, for_branch="body")
    body = _entered(tree.body, inner, _assign(tree.target, item, inner))
    if tree.test:
        inner = Scope(tree, scope, for_branch="test")
        entry = node(Op.BLOCK, *inner.entry(), _assign(tree.target, item, inner))
        condition = node(Op.OR, entry, expression(tree.test, inner))  # A block gives none.
    if tree.else_:
        otherwise = _entered(tree.else_, Scope(tree, scope, for_branch="else"))
    return node(Op.FOR, slot, expression(tree.iter, scope), condition, body, otherwise)


def _macro(tree: nodes.Macro, scope: Scope) -> Node:
    inner, names = Scope(tree, scope), [argument.name for argument in tree.args]
    defaults = [undefined(name) for name in names[: len(names) - len(tree.defaults)]]
    defaults += [expression(default, inner) for default in tree.defaults]
    starts = [
        node(Op.STORE, inner.slot(name), node(Op.LOAD, inner.slot(name), default))
        for name, default in zip(names, defaults, strict=True)
    ]
    body = _entered(tree.body, inner, *starts)
    count = inner.new_slot() - inner.first_slot
    return node(Op.MACRO, inner.first_slot, count, body, *map(constant, names))
