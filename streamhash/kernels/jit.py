"""How Numba compiles the kernels, and the cache of their machine code."""

import gc
import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba.extending
import numpy as np
from numba.core import config, types
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.core.targetconfig import ConfigStack
from numba.misc.appdirs import user_cache_dir

# Read at import, so that it describes the code that this process runs even if the package is upgraded meanwhile.
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()
_USUAL_FOLDERS = [Path(__file__).parent / "__pycache__", Path(user_cache_dir("numba", False), "streamhash")]
_FOLDERS = [Path(chosen, "streamhash")] if (chosen := getattr(config, "CACHE_DIR", "")) else _USUAL_FOLDERS

# A fork waits for another thread's first call of a kernel to load or compile it. The child would hang on this lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class _KernelCache(NullCache):
    """The machine code of one kernel, in files named after everything that the code depends on.

    Numba's own cache notices changes only in a function's own file, and not in the kernels that it calls. It numbers
    a function's files as they are saved, so two unlike processors that save at once can be handed each other's code.
    And it passes over a folder that it cannot write to.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"

    def _files(self, folder: Path, signature: object, context: Any) -> IndexDataCacheFile:
        causes = _SOURCE_DIGEST, numba.__version__, sys.implementation.cache_tag, context.codegen().magic_tuple()
        digest = hashlib.sha256(f"{causes} {signature}".encode()).hexdigest()
        return IndexDataCacheFile(folder, f"{self._name}-{digest[:16]}", None)

    def load_overload(self, signature: object, context: Any) -> CompileResult | None:
        rtsys.initialize(context)  # finished code needs only this, and not the many imports of Numba's compiler
        for folder in _FOLDERS:
            with suppress(OSError, EOFError, UnpicklingError):
                if saved := self._files(folder, signature, context).load(None):
                    return CompileResult._rebuild(context, *saved)
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        """Use the first folder that takes the files. If none does, each process compiles for itself."""
        code = *compiled._reduce()[:-1], ()  # the last part is for Python objects, and would import more of Numba
        for folder in [] if compiled.library.has_dynamic_globals else _FOLDERS:  # those are addresses in this process
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                files = self._files(folder, signature, compiled.target_context)
                files.flush()  # in case they are damaged
                return files.save(None, code)


class _Library(JITCodeLibrary):
    """Optimises the code of a kernel once, with all of its steps in it. Numba would also do so for each step alone."""

    def _optimize_functions(self, module: Any) -> None:
        """This early pass pays only where it takes the counting of references out of loops."""
        module.data_layout = self._codegen._data_layout
        if "wrapper" not in module.name and "NRT_incref" in (function.name for function in module.functions):
            super()._optimize_functions(module)

    def _optimize_final_module(self) -> None:
        if not ConfigStack().top().no_cpython_wrapper:  # Python calls this one
            return super()._optimize_final_module()
        self._finalized = True
        self._get_module_for_linking()  # this keeps a copy for the step's callers
        for function in self.get_defined_functions():
            function.linkage = "available_externally"  # so it gets no machine code of its own


def _compile_quickly(compile_: Callable[..., Any], codegen: Any, *args: Any) -> Any:
    """Compile with that library, and with no collection of garbage. Numba holds its lock, so nothing else compiles."""
    with ExitStack() as restoring:
        restoring.callback(setattr, codegen, "_library_class", codegen._library_class)
        restoring.callback(gc.enable if gc.isenabled() else gc.disable)
        codegen._library_class = _Library
        gc.disable()
        return compile_(*args)


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function at its first call, or loads it from the cache."""
    jit: Any = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)

    def compile_lazily(function: Callable[..., Any]) -> Any:
        compiled, step = jit(function), jit(function, no_cpython_wrapper=True)
        compiled._cache = _KernelCache(function)
        compiled._compiler.compile = partial(_compile_quickly, compiled._compiler.compile, compiled.targetctx.codegen())
        # Other kernels call the step, which need not unpack Python objects, nor be compiled for each constant argument.
        compiled.get_call_template = lambda args, names: step.get_call_template([*map(types.unliteral, args)], names)
        compiled.get_overload = step.get_overload
        return compiled

    return compile_lazily


kernel = _compiler(fastmath=False)  # said outright, or a kernel would take on its caller's setting
# May reorder a sum, so that it runs on vectors. NaN and infinity keep their meaning.
summing_kernel = _compiler(fastmath={"reassoc", "contract"})
# Cannot allocate, and so need not count references: threads that share an array would fight over its count.
lean_kernel = _compiler(_nrt=False, forceinline=False)
# The same, for a step so small that passing its arguments would cost more than its work.
inline_kernel = _compiler(_nrt=False, forceinline=True)


def frozen(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba would compile a kernel twice if its input came both writable and not."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view
