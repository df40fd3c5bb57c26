"""Switches off the parts of Ray that have no setting. Every Python in sandbox.py runs this as it starts."""

import importlib.machinery
import sys

# By module: the owner of a function ("" for the module itself), its name and what takes its place.
CHANGES = {
    "ray._private.accelerators": ("", "get_all_accelerator_managers", set),
    # With the dashboard and the statistics off, this process would still ask cloud metadata services where it runs.
    "ray._private.node": ("Node", "start_api_server", lambda self, **options: None),
    # With the dashboard's packages, each node's agent would watch for GPUs and TPUs.
    "ray._private.utils": ("", "get_dashboard_dependency_error", ImportError),
}


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        owner_name, name, replacement = CHANGES[self.name]
        owner = getattr(module, owner_name) if owner_name else module
        assert hasattr(owner, name), f"this Ray has no {name} to switch off"
        setattr(owner, name, replacement)


class Finder:
    """Changes each module as soon as it is loaded, since `import ray` already probes."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in CHANGES else None
        if spec is not None:
            spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
