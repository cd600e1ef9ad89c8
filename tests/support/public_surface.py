"""What the installed onnxseq offers, found from outside, so that this works on any release."""

import contextlib
import inspect
import io
import re

import onnxseq
from onnxseq import nn
from onnxseq.cli import main


def names():
    """Each public name and member, with its parameters if it can be called."""
    found = {}
    for module in (onnxseq, nn):
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    model = onnxseq.export(nn.Tanh(), ([1.0],))
    found |= _described("validate()", type(onnxseq.validate(model)), constructed=False)
    for instance in (onnxseq.Session(model), onnxseq.Ragged([1], [1])):
        owner = f"onnxseq.{type(instance).__name__}"
        found = {f"{owner}.{name}": None for name in dir(instance) if name[0] != "_"} | found
    return dict(sorted(found.items()))


def flags():
    """Each command's flags, with their choices, as its help shows them."""
    commands = re.findall(r"^    (\w+) ", _help(), re.M)
    found = {"": _flags_in(_help())}
    return found | {command: _flags_in(_help(command)) for command in commands}


def printed_by(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([str(argument) for argument in arguments])
    return text.getvalue()


def _help(*command):
    return printed_by(*command, "--help")


def _flags_in(text):
    found = set()
    for line in re.findall(r"^  (-.*?)(?:  |$)", text, re.M):
        spellings = re.findall(r"(?:^|, )(--?[\w-]+)", line)
        choices = [c for group in re.findall(r"{(.*?)}", line) for c in group.split(",")]
        found |= {*spellings, *(f"{spellings[-1]} {choice}" for choice in choices)}
    return sorted(found)


def _described(name, item, constructed=True):
    is_plain = not callable(item) or (inspect.isclass(item) and issubclass(item, Exception))
    found = {name: None if is_plain or not constructed else _parameters(item)}
    for owner in reversed(getattr(item, "__mro__", ())):
        for key, member in vars(owner).items() if owner.__module__.startswith("onnxseq") else ():
            if key[0] != "_" or (key.endswith("__") and inspect.isfunction(member)):
                is_method = inspect.isroutine(getattr(item, key)) and key[0] != "_"
                found[f"{name}.{key}"] = _parameters(getattr(item, key)) if is_method else None
    return found


def _parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))
