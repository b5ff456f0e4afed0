from dataclasses import replace

from compiling import CPU

from axfuse.codegen.emit.kernel import Writer, render


def test_clang_s_prefetch_is_used_only_where_it_is_known_to_build():
    def frame(*quirks):
        writer = Writer(replace(CPU, quirks=quirks), "int", lambda tensor: False)
        writer.helper("prefetch_x", 1)
        writer.helper("prefetch_near_x", 1)
        return render("emit/kernel", writer=writer, labels=[], parameters=[], starts=[], body="", group_size=1)

    assert "__builtin_prefetch" in frame("builtin_prefetch")
    assert "__builtin_prefetch" not in frame()
