"""The public names, as the tool that builds the reference sees them."""

import functools
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
PACKAGES = ("rdmacm_core", "rdmacm_ib", "rdmacm_iwarp", "rdmacm_roce", "rdmacm_shm")


@functools.cache
def public_modules():
    """Each package that has an `__all__`, and each integration that has."""
    loader = griffe.GriffeLoader(search_paths=[ROOT, *ROOT.glob("plugins/*")])
    roots = [loader.load(name) for name in PACKAGES]
    loader.resolve_aliases(external=False)
    return [module for root in roots for module in _modules(root) if _is_public(module)]


def _modules(module):
    yield module
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from _modules(member)


def _is_public(module):
    return module.exports and (module.is_init_module or ".integrations." in module.path)


def public_names():
    """Each public path, with its object. A class's members count, also those it inherits."""
    for module in public_modules():
        for name in map(str, module.exports):
            yield f"{module.path}.{name}", (exported := module[name])
            if exported.is_class:
                for key, member in exported.all_members.items():
                    # The suite's checks are for pytest to call, and the last is pydantic's.
                    if not key.startswith(("_", "test_", "model_config")):
                        yield f"{module.path}.{name}.{key}", member


def lacks_docstring(named):
    """An override has its base's docstring. A field may be named in its class's instead.

    The constants of an enum, which are those of a C header or a specification, need none.
    """
    named = named.final_target if named.is_alias else named
    owner = named.parent
    if not owner.is_class:
        return not named.docstring
    classes = [owner, *owner.mro()]
    if any(each.members[named.name].docstring for each in classes if named.name in each.members):
        return False
    if named.is_function or "property" in named.labels:
        return True
    is_constant = any(str(base).endswith(("Enum", "Flag")) for base in owner.bases)
    text = "".join(each.docstring.value for each in classes if each.docstring)
    return not (is_constant and text) and f"`{named.name}`" not in text


if __name__ == "__main__":
    print(*(path for path, named in public_names() if lacks_docstring(named)), sep="\n")
