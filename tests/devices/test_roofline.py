import pytest

from jaxdraft.devices.gpus import Rates
from jaxdraft.devices.hlo import fp8_share, read_program, seconds_by_kind

PROGRAM = """HloModule example

%update (a: f32[100,10], b: f32[4,10], i: s32[]) -> f32[100,10] {
  %a = f32[100,10]{1,0} parameter(0)
  %b = f32[4,10]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %old = f32[4,10]{1,0} dynamic-slice(%a, %i, %i), dynamic_slice_sizes={4,10}
  %new = f32[4,10]{1,0} add(%old, %b)
  ROOT %put = f32[100,10]{1,0} dynamic-update-slice(%a, %new, %i, %i)
}

%body (x: f8e4m3fn[30,20], w: f8e4m3fn[10,20]) -> bf16[30,10] {
  %x = f8e4m3fn[30,20]{1,0} parameter(0)
  %w = f8e4m3fn[10,20]{1,0} parameter(1)
  %kernel = f32[9999]{0} custom-call(%x), custom_call_target="__gpu$xla.gpu.triton"
  ROOT %y = (bf16[30,10]{1,0}, s8[99999]{0}) custom-call(%x, %w), \
custom_call_target="__cublas$lt$matmul$f8", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}
}

ENTRY %main (p: f32[100,10], q: f32[4,10], n: s32[], v: bf16[2000]) -> f32[100,10] {
  %p = f32[100,10]{1,0} parameter(0)
  %q = f32[4,10]{1,0} parameter(1)
  %n = s32[] parameter(2)
  %v = bf16[2000]{0} parameter(3)
  %fused = f32[100,10]{1,0} fusion(%p, %q, %n), kind=kLoop, calls=%update
  %thin = bf16[] dot(%v, %v), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  %data = (s32[]) while(%n), condition=%body, body=%body, metadata={op_name="jit(f)/anchors/while"}
  %fixed = (s32[]) while(%n), condition=%body, body=%body, backend_config={"known_trip_count":{"n":"2"}}
  %start = (bf16[2000]{0}, bf16[8000]{0}) all-gather-start(%v), dimensions={0}
  %done = bf16[8000]{0} all-gather-done(%start)
  ROOT %scattered = f32[25,10]{1,0} reduce-scatter(%p), dimensions={0}, to_apply=%update
}
"""


def test_each_kernel_costs_the_longer_of_its_products_and_its_traffic():
    rates = Rates(bfloat16=100, fp8=20, float32=1, attention=1, memory=10, link=5, host_copy=1)
    seconds = seconds_by_kind(read_program(PROGRAM), rates, 4, {"jit(f)/anchors/while": 3}.get)
    assert seconds == pytest.approx(
        {
            "memory": (160 + 160 + 4 + 160) / 10,
            "products": (4000 + 4000 + 2) / 10 + (3 + 2) * 12_000 / 20,
            "collectives": (16_000 + 4000) * 3 / 4 / 5,
        }
    )
    assert fp8_share(PROGRAM) == 24_000 / 28_000
