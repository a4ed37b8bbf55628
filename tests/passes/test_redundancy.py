import onnxjit
from onnxjit.passes import merge_common_subexpressions, remove_dead_code
from tests.helpers import assert_rewrites, assert_stays, parse


def test_dead_nodes_go_at_every_depth_and_captured_ones_stay():
    assert_rewrites(
        remove_dead_code,
        """g (float[2] x, bool c) => (float[2] y) {
            captured = Relu(x)
            unused = Exp(x)
            y = If(c) <then_branch = t () => (float[2] p) { p = Neg(captured) },
                       else_branch = e () => (float[2] q) { d = Neg(unused) q = Abs(x) }> }""",
        """
        captured: f32[2] = Relu(x)
        y: f32[2] = If(c)
          then_branch() {
            p: f32[2] = Neg(captured)
            return p
          }
          else_branch() {
            q: f32[2] = Abs(x)
            return q
          }
        """,
    )


def test_twin_chains_merge():
    assert_rewrites(
        merge_common_subexpressions,
        """g (float[2] x) => (float[2] y) <float k = {3}, float also = {3}> {
            a = Mul(x, k)
            b = Mul(x, also)
            c = LeakyRelu(a)
            d = LeakyRelu<alpha=0.01>(b)
            y = Add(c, d) }""",
        """
        a: f32[2] = Mul(x, 3.0)
        c: f32[2] = LeakyRelu(a)
        y: f32[2] = Add(c, c)
        """,
    )


def test_twin_outputs_keep_both_names():
    assert_rewrites(
        merge_common_subexpressions,
        "g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Neg(x) }",
        """
        y: f32[2] = Neg(x)
        z: f32[2] = Identity(y)
        """,
    )


def test_look_alikes_stay():
    assert_stays(
        merge_common_subexpressions,
        """g (float x, float w) => (float[] y)
            <float p = {0.0}, float m = {-0.0}, float[1] v = {0}> {
            a = Div(x, p) b = Div(x, m) c = Div(x, v)
            d = Sub(x, w) e = Sub(w, x)
            f = Elu<alpha=2.0>(x) h = Elu(x)
            y = Max(a, b, c, d, e, f, h) }""",
    )


def test_sibling_branches_do_not_share():
    assert_stays(
        merge_common_subexpressions,
        """g (float[2] x, bool c) => (float[2] y) {
            y = If(c) <then_branch = t () => (float[2] p) { p = Neg(x) },
                       else_branch = e () => (float[2] q) { q = Neg(x) }> }""",
    )


def test_random_and_unknown_operators_are_not_merged():
    model = parse("""g (float[2] x) => (float[2] y) {
        a = RandomNormalLike(x) b = RandomNormalLike(x) c = custom.F(x) d = custom.F(x)
        y = Sum(a, b, c, d) }""")
    assert len(merge_common_subexpressions(onnxjit.load(model)).nodes) == 5
