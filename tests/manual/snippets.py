"""Runs a page's Python, given the names that its prose introduces."""

import ast
import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import msgspec
import openai
import pydantic
from PIL import Image
from safetensors.numpy import load_file

import headrace
from headrace.config.flags import parse_launch_args
from headrace.core.list_kind import Load
from tests.manual.pages import ROOT
from tests.support.rig import Rig, tokens
from tests.support.vision import SMOLVLM


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]  # a random model would never end a free string


class Interpreter(ExitStack):
    def __init__(self, page, shared, stand_in):
        super().__init__()
        self._page, self._shared, self._stand_in = page, shared, stand_in
        self._names = {}

    def run(self, block, source):
        tree = ast.increment_lineno(ast.parse(source), block.line)
        if any(isinstance(node, ast.ImportFrom) and node.module.startswith("headrace.ray") for node in tree.body):
            return _check_without_ray(tree)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        own = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for name in used - own:
            if name not in self._names and (give := getattr(self, f"_give_{name.lower()}", None)):
                self._names[name] = give()
        code = compile(tree, str(ROOT / self._page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, self._names)):
            asyncio.run(result)
        if "engine" in own:
            del self._names["engine"]  # its `with` has closed it
        assert self._names.get("success", True), self._names["message"]
        return None

    def _give_engine(self):
        model = self._stand_in(SMOLVLM if self._page == "docs/images.md" else "any")
        return self.enter_context(headrace.Engine(model_path=model, threads=1, max_total_tokens=4096))

    def _give_client(self):
        http = openai.DefaultHttpxClient(trust_env=False)
        return self.enter_context(openai.OpenAI(base_url=f"{self._shared.url}/v1", api_key="unused", http_client=http))

    def _give_model(self):
        weights = load_file(Path(self._stand_in("any"), "model.safetensors"))
        return SimpleNamespace(state_dict=lambda: weights, named_parameters=lambda: iter(weights.items()))

    def _give_scheduler(self):
        return self._rig().scheduler

    def _give_runner(self):
        return self._rig().runner

    def _rig(self):
        if "_rig" not in self._names:
            rig = self._names["_rig"] = Rig()
            rig.submit(tokens(4))
            rig.step()  # the fake model learns of a request from a step that its checker has seen
        return self._names["_rig"]

    def _give_disk(self):
        return self.enter_context(ThreadPoolExecutor())

    _give_policy = _give_model
    _give_params = staticmethod(lambda: {"max_new_tokens": 4})
    _give_schema = staticmethod(City.model_json_schema)
    _give_city = staticmethod(lambda: City)
    _give_load = staticmethod(lambda: Load)
    _give_image = staticmethod(lambda: Image)
    _give_train = staticmethod(lambda: lambda: None)
    _give_save = staticmethod(lambda: msgspec.json.encode)


def _check_without_ray(tree):
    """Only `make test-clients` installs Ray. Here, what is imported must exist, and the flags must be the server's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("headrace"):
            module = ast.parse((ROOT / "src" / f"{node.module.replace('.', '/')}.py").read_text())
            assert {alias.name for alias in node.names} <= {getattr(part, "name", None) for part in module.body}
        elif isinstance(node, ast.Dict) and "model_path" in (flags := ast.literal_eval(node)):
            flags.pop("deployment", None)
            parse_launch_args(flags)
