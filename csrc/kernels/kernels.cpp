// Compiled once for each instruction set, with PLANCHA_ISA and PLANCHA_ISA_HEADER naming it.
#include PLANCHA_ISA_HEADER

#include "kernels/attention.h"
#include "kernels/bidirectional.h"
#include "kernels/grid_formats.h"
#include "kernels/kv_coded.h"
#include "kernels/kv_fp8.h"
#include "kernels/kv_int16.h"
#include "kernels/matmul.h"
#include "kernels/probes.h"
#include "kernels/quantised_formats.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace plancha::PLANCHA_ISA {

constexpr WeightFormat kFormats[] = {
    describe<Float32>("F32"),
    describe<Float16>("F16"),
    describe<BFloat16>("BF16"),
    describe<Q8_0>("Q8_0"),
    describe<Q4_0>("Q4_0"),
    describe<Q6_K>("Q6_K"),
    describe<Q4_1>("Q4_1"),
    describe<Q5_0>("Q5_0"),
    describe<Q5_1>("Q5_1"),
    describe<Q2_K>("Q2_K"),
    describe<Q3_K>("Q3_K"),
    describe<Q4_K>("Q4_K"),
    describe<Q5_K>("Q5_K"),
    describe<IQ4_NL>("IQ4_NL"),
    describe<IQ4_XS>("IQ4_XS"),
    describe<SmallGrid2>("GRID2_SMALL"),
    describe<Grid2>("GRID2"),
    describe<SmallGrid3>("GRID3_SMALL"),
    describe<Grid3>("GRID3"),
    describe<Mxfp4>("MXFP4"),
    describe<Nvfp4>("NVFP4"),
    describe<Fp8>("FP8"),
    describe<Affine<4, 1>>("INT4_32"),
    describe<Affine<4, 4>>("INT4_128"),
    describe<Affine<8, 1>>("INT8_32"),
    describe<Affine<8, 4>>("INT8_128"),
    describe<Offset<4, 1>>("OFFSET4_32"),
    describe<Offset<8, 1>>("OFFSET8_32"),
    describe<Offset<3, 2>>("OFFSET3_64"),
    describe<Offset<4, 2>>("OFFSET4_64"),
    describe<Offset<5, 2>>("OFFSET5_64"),
    describe<Offset<6, 2>>("OFFSET6_64"),
    describe<Offset<8, 2>>("OFFSET8_64"),
};

constexpr KvFormat kKvFormats[] = {
    describe_kv<Int16Keys, Int16Values>("INT16"),
    describe_kv<Fp8Keys, Fp8Values>("FP8"),
    describe_kv<CodedKeys<8>, CodedValues<8>>("INT8"),
    describe_kv<CodedKeys<8>, CodedValues<4>>("K8V4"),
    describe_kv<CodedKeys<4>, CodedValues<4>>("INT4"),
    describe_kv<CodedKeys<4>, CodedValues<4>, true>("INT4_RESIDUAL"),
    describe_kv<CodedKeys<4>, NoValues>("SKETCH"),
};

extern constinit const Kernels kKernels = {
    .name = PLANCHA_ISA_NAME,
    .formats = kFormats,
    .format_count = sizeof kFormats / sizeof *kFormats,
    .kv_formats = kKvFormats,
    .kv_format_count = sizeof kKvFormats / sizeof *kKvFormats,
    .row_ops = kRowOps,
    .row_op_count = sizeof kRowOps / sizeof *kRowOps,
    .low_rank = low_rank,
    .rebase = rebase,
    .squared_distance = squared_distance,
    .index_score = index_score,
    .attend_bidirectionally = attend_bidirectionally,
    .convolve = convolve,
    .recur = recur,
    .merge = merge,
    .normalise = normalise,
    .argmax = argmax,
    .exponentiate = exponentiate,
    .read = read,
    .spin_integers = spin_integers,
    .spin_floats = spin_floats,
};

}  // namespace plancha::PLANCHA_ISA
