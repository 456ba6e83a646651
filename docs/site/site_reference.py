"""The reference, generated from the code: commands, settings, models, the API and the modules."""

import ast
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer.main
from pydantic.fields import FieldInfo
from sphinx.pycode import ModuleAnalyzer

import privrec
from privrec.cli.main import build_app
from privrec.core.options import Options
from privrec.core.settings import OWN_OPTIONS, Settings
from privrec.core.verdict_settings import VerdictSettings
from privrec.models import Recipe, RecordOptions
from privrec.models.registry import BUILT_IN

PACKAGE = Path(privrec.__file__).resolve().parent
#: Each page of the API: its modules, with their public names. None stands for `__all__`.
API: dict[str, dict[str, list[str] | None]] = {
    "Running and serving": {
        "privrec": None,
        "privrec.datasets": ["synthetic"],
        "privrec.studies.verdict": ["verdict", "VerdictSettings", "Verdict"],
        "privrec.studies.stored": ["open_study"],
    },
    "Writing a model": {"privrec.models": None, "privrec.models.testing": ["ModelContract"]},
    "Writing a strategy": {"privrec.strategies": None},
}
#: The public members of classes that also have others. Any other class shows all that it documents.
MEMBERS = {
    "Settings": "replace, without_privacy",
    "VerdictSettings": "replace",
    "Options": "replace",
    "RecordOptions": "replace",
    "Dataset": "summary",
    "Run": "folder, result, metrics, intervals, groups, tables, privacy, settings, model_folder, "
    "release, recommend",
    "Release": "model_name, catalogue, state, privacy, tables, scorer, recommend",
    "RecordModel": "record, network, default_recipe, recipe, user_records, record_noise, loaded, "
    "local_rate, folded_in",
}


def pages() -> dict[str, dict[str, str]]:
    """The text of each page by its path, under the section of `reference.md` that lists it."""
    packages = sorted(each.parent for each in PACKAGE.glob("*/__init__.py"))
    return {
        "Commands": {"reference/commands.md": _commands()},
        "Settings": {"reference/settings.md": _settings()},
        "Models": {"reference/models.md": _models()},
        "Python API": {
            f"reference/{title.lower().replace(' ', '-')}.rst": _api(title) for title in API
        },
        "Modules": {f"reference/modules/{each.name}.md": _modules(each) for each in packages},
    }


def module_label(path: Path) -> str | None:
    """The site's label for a module or a package of privrec, if it shows its docstring."""
    module = path / "__init__.py" if path.is_dir() else path
    if module.suffix != ".py" or PACKAGE not in module.parents[1:] or not module.exists():
        return None
    return "-".join(module.relative_to(PACKAGE.parent).with_suffix("").parts).replace("__", "")


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(header), *([" ".join(cell.split()) for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    cells = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
    return "".join(f"| {line} |\n" for line in cells) if len(lines) > 2 else ""


def _code(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def _each_command(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    yield name, command
    for word, each in getattr(command, "commands", {}).items():
        yield from _each_command(each, f"{name} {word}")


def _commands() -> str:
    fields = Settings.model_fields | VerdictSettings.model_fields
    text = ["# Commands"]
    for name, command in _each_command(typer.main.get_command(build_app()), "privrec"):
        shared = [
            each
            for each in command.params
            if each.name in fields and (each.help or "").startswith(fields[each.name].description)
        ]
        own = (_parameter(each) for each in command.params if each not in shared)
        text += [f"## {name}", inspect.cleandoc(command.help)]
        text.append(_table(["Argument or flag", "Default", "Meaning"], own))
        if shared:
            flags = _code(each.opts[0] for each in shared)
            text.append(f"It also takes these [settings](settings.md): {flags}.")
    return "\n\n".join(text)


def _parameter(each: Any) -> list[str]:
    is_argument = each.param_type_name == "argument"
    names = [each.metavar or each.name.upper()] if is_argument else each.opts + each.secondary_opts
    default = "" if each.default is None or each.default is False else _code([each.default])
    return [_code(names), "Required" if each.required else default, each.help or ""]


def _meaning(group: type[Options], name: str) -> str:
    """A field's description or its `#:` comment, from the nearest class that has one."""
    for each in group.__mro__:
        if name in inspect.get_annotations(each):
            comments = ModuleAnalyzer.for_module(each.__module__).find_attr_docs()
            comment = " ".join(comments.get((each.__qualname__, name), ()))
            if meaning := each.model_fields[name].description or comment.strip():
                return meaning
    if issubclass(group, RecordOptions):  # these override the fields of a recipe
        described = re.search(rf"^    {name}: (.*(\n {{8}}.*)*)", inspect.getdoc(Recipe), re.M)
        return described[1] if described else ""
    return ""


def _values(field: FieldInfo) -> str:
    kinds = [field.annotation, *get_args(field.annotation)]
    if choices := [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]:
        return f"One of {_code(choices)}."
    signs = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
    limits = [
        f"{sign} {getattr(limit, name)}".removesuffix(".0")
        for name, sign in signs.items()
        for limit in field.metadata
        if hasattr(limit, name)
    ]
    return f"({', '.join(limits)})" if limits else ""


def _field(group: type[Options], name: str, shown: str) -> list[str]:
    field = group.model_fields[name]
    default = field.get_default(call_default_factory=True)
    value = str(default).lower() if isinstance(default, bool) else default
    cell = "" if default in (None, {}) else _code([value])
    return [f"`{shown}`", cell, f"{_meaning(group, name)} {_values(field)}"]


def _settings() -> str:
    groups: dict[str, list[list[str]]] = {}
    for group in (Settings, VerdictSettings):
        for name in group.model_fields:
            flag = group.spell(name)
            if name in OWN_OPTIONS:
                flag = f"--set {flag[2:]}.NAME=VALUE"
            owner = next(each for each in group.__mro__ if name in inspect.get_annotations(each))
            title = owner.__name__.removesuffix("Settings")
            groups.setdefault(title, []).append(_field(group, name, flag))
    tables = (f"## {t}\n\n{_table(['Flag', 'Default', 'Meaning'], r)}" for t, r in groups.items())
    return "\n\n".join(["# Settings", *tables])


def _models() -> str:
    text = ["# Models and their options"]
    for name in BUILT_IN:
        module, _, class_name = BUILT_IN[name].partition(":")
        model = getattr(importlib.import_module(module), class_name)
        label = module_label(Path(inspect.getfile(model)).resolve())
        rows = (_field(model.options_type, each, each) for each in model.options_type.model_fields)
        text += [f"## {name}", inspect.getdoc(model), f"In [`{module}`](#{label})."]
        text.append(_table(["Option", "Default", "Meaning"], rows))
    return "\n\n".join(text)


def _api(title: str) -> str:
    text = [f"{title}\n{'=' * len(title)}"]
    for module_name, names in API[title].items():
        module = importlib.import_module(module_name)
        text.append(f"{module_name}\n{'-' * len(module_name)}\n\n.. module:: {module_name}")
        entries = {name: getattr(module, name) for name in names or module.__all__}
        for name in sorted(entries, key=lambda name: name[0].isupper()):
            text.append(_api_entry(name, entries[name]))
    return "\n\n".join(text) + "\n"


def _api_entry(name: str, value: Any) -> str:
    if get_origin(value):
        return f".. py:type:: {name}\n   :canonical: {value}"
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass makes that one up
        raise ValueError(f"{name} is public, so it needs a docstring")
    if not inspect.isclass(value):
        return f".. autofunction:: {name}"
    if issubclass(value, Exception):
        return f".. autoexception:: {name}\n   :show-inheritance:"
    is_built_by_privrec = name in ("Dataset", "Release", "Run", "Study")
    members = f"   :members: {MEMBERS.get(name, '')}"
    return f".. autoclass:: {name}{'()' * is_built_by_privrec}\n{members}"


def _modules(package: Path) -> str:
    text = []
    for path in sorted(package.rglob("*.py"), key=lambda p: (p.parent, p.stem != "__init__", p)):
        source = path.relative_to(PACKAGE.parent)
        name = ".".join(source.with_suffix("").parts).removesuffix(".__init__")
        heading = f"## {name.split('.', 2)[2]}" if text else f"# {name}"
        docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        text.append(f"({module_label(path)})=\n{heading}\n\n{docstring}\n\n[Source](/{source})")
    return "\n\n".join(text)
