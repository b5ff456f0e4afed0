"""What can be told of Windows and macOS from any system."""

import ast
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINKED = ["graph", "passes", "codegen", "runtime", "tools"]
ONLY_ON_UNIX = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}


def test_no_module_needs_unix_in_order_to_be_imported():
    for path in (path for folder in ["axfuse", *LINKED] for path in (ROOT / folder).rglob("*.py")):
        top = ast.parse(path.read_text("utf-8")).body
        names = {alias.name for node in top if isinstance(node, ast.Import) for alias in node.names}
        names |= {node.module for node in top if isinstance(node, ast.ImportFrom)}
        assert names.isdisjoint(ONLY_ON_UNIX), path


def test_a_checkout_without_symbolic_links_can_be_imported(tmp_path):
    shutil.copytree(ROOT / "axfuse", tmp_path / "axfuse", ignore=lambda folder, names: LINKED)
    for folder in LINKED:
        shutil.copytree(ROOT / folder, tmp_path / folder)
        (tmp_path / "axfuse" / folder).write_text(f"../{folder}")
    script = f"""
import sys
sys.path = [".", *sys.path, {sysconfig.get_path("purelib")!r}]
import axfuse as af
print(af.reference(af.full({{}}, 2) + 1)())
"""
    done = subprocess.run([sys.executable, "-E", "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "3.0", done.stderr
