from axfuse.runtime.build.hidden_ptx import uncovered


def test_a_directive_goes_to_the_head_of_its_own_kernel():
    ptx = b".target sm_90, texmode\n.entry a()\n{\nret;\n}\n.entry b()\n{\n//^.minnctapersm 1\n//@wgmma;\n}\n"
    head, first, second = uncovered(ptx).split(b".entry")
    assert head == b".target sm_90a, texmode\n"
    assert first == b" a()\n{\nret;\n}\n"
    assert second.startswith(b" b()\n.minnctapersm 1\n{") and b"\nwgmma;" in second
