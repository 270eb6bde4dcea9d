"""Made-up files in the layouts of other tools, by their names."""

import json


def event(name, start, length, sizes, types, strides=None, values=None):
    stated = {"Input Dims": sizes, "Input type": types, "Input Strides": strides, "Concrete Inputs": values}
    name = name if "::" in name else f"aten::{name}"
    return {
        "ph": "X",
        "cat": "cpu_op",
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": start,
        "dur": length,
        "args": stated,
    }


def trace(*events):
    return json.dumps({"schemaVersion": 1, "traceEvents": events}, indent=1)


def _linear(start):
    bf16 = ["c10::BFloat16"] * 3
    yield event("linear", start, 9, [[2, 5, 32], [48, 32], [48]], ["float"] * 3)
    yield event("linear", start + 1, 7, [[2, 5, 32], [48, 32], [48]], bf16)
    yield event("addmm", start + 2, 5, [[48], [10, 32], [32, 48]], bf16, [[1], [32, 1], [1, 32]])


_X, _W, _HALF = [4, 16, 14, 12], [32, 16, 3, 3], ["c10::Half"] * 11
_STRIDES = [[2688, 1, 192, 16], [144, 9, 3, 1], *[[]] * 8]
_SETTINGS = ["[2, 2]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1"]
_CONV = [_X, _W, *[[]] * 7], _HALF, _STRIDES, ["", "", "", *_SETTINGS]
_BACKWARD = (
    [[4, 32, 7, 6], _X, _W, *[[]] * 8],
    _HALF,
    [[], *_STRIDES],
    [*[""] * 4, *_SETTINGS, "[False, True, True]"],
)
_DGRAD = [*[""] * 4, "[1, 1]", *_SETTINGS[1:], "[True, False, False]"]
_SCALED = (
    [[64, 512], [512, 256], [64, 4], [4, 2], [], [], []],
    ["c10::Float8_e4m3fnuz"] * 2 + ["float"] * 2 + ["", "", "Scalar"],
    [[512, 1], [1, 512], [4, 1], [2, 1], [], [], []],
    [*[""] * 6, "15"],
)
_CK_NAME = "a8w8_blockscale_1x128x128_256x16x64x256_16x16_16x16_1x1_intrawave_v1"
_UNIVERSAL = (
    "DeviceGemmXdlUniversal<Default, RCR> BlkSize: 256, BlkTile: 128x32x64, BlkGemmPipelineVersion: v3"
)
_CUTLASS = "cutlass_tensorop_h1688gemm_128x64_32x2_tn_align8"
_OPERANDS = "64,32,16,e4m3:row,e4m3:column,f16:column"
_MOE = "1024,256,8,2,ActivationType.Silu,torch.bfloat16,QuantType.No"
_TUNED = "    transA,transB,m,n,k,a_type,b_type,c_type,d_type,scaleA,scaleB,activation_type,bias_vector,us,solution_index,gcnArchName,CUs"  # noqa: E501

FILES = {
    "trace.json": trace(
        *_linear(0),
        *_linear(10),
        event("convolution", 20, 9, *_CONV),
        event("_convolution", 21, 7, *_CONV),
        event("convolution_backward", 30, 9, *_BACKWARD),
        event("bmm", 40, 9, [[3, 7, 16], [3, 16, 8]], _HALF, [[112, 1, 7], [128, 8, 1]]),
        event("_scaled_mm", 50, 9, *_SCALED),
        event("mylib::gemm_fused", 60, 9, [[1, 2]], _HALF),
        event("relu", 70, 9, [[1, 2]], _HALF),
    ),
    "GEMM.csv": """\
name,param: M,param: N,param: K,param: stride_A,param: stride_B,param: dtype_A_B,param: transpose,name_count
aten::mm,10,48,32,"(32, 1)","(1, 32)","('c10::BFloat16', 'c10::BFloat16')","(True, False)",7
aiter::gemm_a16w16,4,96,32,,,"('c10::BFloat16', 'c10::BFloat16')","(True, False)",2
""",
    "ops_unique_args.csv": f"""\
name,Input Dims,Input type,Input Strides,Concrete Inputs,operation_count
aten::add,"((3,),)","('float',)","((1,),)","('',)",9
aten::convolution_backward,"{_BACKWARD[0]}","{_HALF}","{[[], [2688, 168, 12, 1], *_STRIDES[1:]]}",\
"{_DGRAD}",5
""",
    "tunableop.csv": """\
Validator,PT_VERSION,2.9.0
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
GemmAndBiasTunableOp_BFloat16_TN,tn_96_8_32_ld_32_40_96,Gemm_Hipblaslt_77,0.0125
GemmStridedBatchedTunableOp_float_NT,nt_4_5_6_B_3,Default,inf
ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_Half_TN,tn_64_16_128_ld_128_128_64_rw_1_bias_Half
""",
    "profile.csv": f"""\
cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio
304,16,512,256,ck,8,0,9.5,{_CK_NAME},1.1,2.2,0.0
304,16,512,256,ck,8,1,4.5,{_CK_NAME},1.1,2.2,0.6
304,16,512,256,ck,8,2,-1,{_CK_NAME},Null,Null,1.0
""",
    "moe.csv": f"""\
token,model_dim,inter_dim,expert,topk,act_type,dtype,q_type,block_m,ksplit,us1,kernelName1,us2,kernelName2,us,run_1stage,_tag
4,{_MOE},32,0,1.5,up,2.5,down,4.0,0,
8,{_MOE},16,0,3.5,fused,0.0,Null,3.5,1
""",
    "ckprofiler.log": f"""\
$ bin/ckProfiler gemm 1 0 1 1 0 1 64 32 16 24 -1 32
found 3 instances
Perf:       0.02 ms, 1.5 TFlops, 2.5 GB/s, DeviceGemmXdl<256, 128, 64, 4, 8>
Error: Incorrect results! out[3] != ref[3]: 1 != 2
DeviceGemmDl<256, 128, 128, 16, 2> does not support this problem
Perf:       0.03 ms, 1.5 TFlops, 2.5 GB/s, DeviceGemmXdl<256, 128, 64, 4, 8>
Best Perf for datatype = f16 M = 64 : 0.02 ms, 1.5 TFlops, 2.5 GB/s, DeviceGemmXdl<256, 128, 64, 4, 8>
+ ckProfiler gemm_universal 7 1 1 1 0 1 64 32 16 -1 -1 -1 -1
Perf: 0.04 ms, 1 TFlops, 2 GB/s, {_UNIVERSAL}, KBatch 1
Error: Incorrect results! out[3] != ref[3]: 1 != 2
Perf: 0.05 ms, 1 TFlops, 2 GB/s, {_UNIVERSAL}, KBatch 2
ckProfiler grouped_conv_bwd_data 2 1 0 1 0 1 2 2 4 16 8 3 3 14 12 2 1 1 1 1 1 0 1
Perf: 0.06 ms, 1 TFlops, 2 GB/s, DeviceGroupedConvBwdData<64, 16, 64, 32, Default>
""",
    "cutlass.log": f"""\
=============================
  Problem ID: 1

        Provider: CUTLASS
   OperationKind: gemm
       Operation: {_CUTLASS}
          Status: Success
     Disposition: Not verified
       Arguments: --m=64 --n=32 --k=16 --A=e4m3:row --B=e4m3:column  \\
                  --C=f16:column --beta=0 --split_k_slices=1
         Runtime: 0.021  ms

CSV Results:

Problem,Provider,OperationKind,Operation,Disposition,Status,m,n,k,A,B,C,split_k_slices,Runtime
1,CUTLASS,gemm,{_CUTLASS},not_verified,success,{_OPERANDS},1,0.021
2,CUTLASS,gemm,{_CUTLASS},incorrect,success,{_OPERANDS},2,0.011
2,cuBLAS,gemm,{_CUTLASS},not_supported,error_not_supported,{_OPERANDS},2,
Problem,Provider,OperationKind,Operation,Disposition,Status,conv_kind,n,h,w,c,k,r,s,p,q,pad_h,pad_w,Activation,Output,Runtime
1,CUTLASS,conv2d,cutlass_dgrad,passed,success,dgrad,4,14,12,16,32,3,3,14,12,1,1,f16:nhwc,f16:nhwc,0.5
""",
    "add.autotune.json": json.dumps(
        {
            "key": [4096, True, "torch.float16", "torch.float32"],
            "configs_timings": [
                [
                    {"kwargs": {"BLOCK": 64}, "num_warps": 4, "maxnreg": None, "pre_hook": None},
                    [0.025, 0.02, 0.03],
                ],
                [{"kwargs": {"BLOCK": 512}, "num_warps": 8}, [float("inf")] * 3],
            ],
        }
    ),
    "cache.json": """\
{
"device_name": "AMD Instinct MI300X", "kernel_name": "blur", "problem_size": [640, 480],
"tune_params_keys": ["block", "tile"],
"cache": {
"32": {"block": 32, "tile": [2, 4], "time": 0.25, "compile_time": 80.5},
"64": {"block": 64, "tile": [2, 4], "__error__": "CompilationFailedConfig"},
"2048": {"block": 2048, "tile": [2, 4], "time": "InvalidConfig"},""",
    "t4.json": json.dumps(
        {
            "metadata": {"timeunit": "miliseconds"},
            "results": [
                {"configuration": {"unroll": 0}, "times": {"runtimes": [1, 2]}, "invalidity": "correct"},
                {
                    "configuration": {"unroll": "1"},
                    "invalidity": "correct",
                    "measurements": [{"name": "time", "value": 3, "unit": "us"}],
                },
                {"configuration": {"unroll": 2}, "times": {"runtimes": [1]}, "invalidity": "correctness"},
            ],
        }
    ),
    "mixed_mm.txt": """\
{"shared_memory": 65536, "name": "mixed_mm", "numerical_features": ["m", "k", "n"], "categorical_features": []}
m,k,n,mat1_dtype,mat2_dtype,mat1_stride_0,mat1_stride_1,mat2_stride_0,mat2_stride_1,choice,feedback
8,32,64,torch.float16,torch.int8,32,1,1,32,extern_fallback_mixed_mm,0.031
8,32,64,torch.float16,torch.int8,32,1,1,32,type=triton_BLOCK-M=16_numwarps=4,inf
""",
    "inductor.log": """\
AUTOTUNE addmm(8x64, 8x32, 32x64)
strides: [0, 1], [32, 1], [1, 32]
dtypes: torch.bfloat16, torch.bfloat16, torch.bfloat16
  triton_mm_17 0.0100 ms 100.0% BLOCK_M=16, EVEN_K=True, num_warps=4
  bias_addmm 0.0200 ms 50.0%
AUTOTUNE convolution(1x3x8x8, 4x3x1x1)
  convolution 0.0300 ms 100.0%
""",
    "rocke.log": """\
$ python benchmark_grouped_conv.py --run-from-cache c --direction dgrad \\
    --sH 2 --sW 2
# Case 1/1: N4H14W12C16_K32Y3X3 bf16 dgrad — 2 instances admitted
  verify a: PASS
  [1/2]*    0.1 TFLOPS     0.020 ms  dgrad-implicit_gemm-bf16-2d-t64x32x16-w1x2-v8x8x4-mem-sk2
  verify b: FAIL(rel_err=3.00e-01)
  [2/2]     0.2 TFLOPS     0.010 ms  dgrad-implicit_gemm-bf16-2d-t32x32x16-w1x1-v8x8x4-mem
Best: 0.1 TFLOPS — a  0.020 ms
""",
    "rocke.csv": """\
rank,shape,sH,sW,pH,pW,dH,dW,groups,dtype,direction,tile_m,split_k,rocke_ms,passed,kernel_name,ck_ms
1,N4H14W12C16_K32Y3X3G2,2,2,1,1,1,1,2,fp16,wgrad,64,4,0.125,True,x,0.5
2,N4H14W12C16_K32Y3X3G2,2,2,1,1,1,1,2,fp16,wgrad,32,1,0.25,False,y,0.5
""",
    "hipblaslt.txt": "Git Version: 1a2b\n"
    + "".join(
        f"{_TUNED}\n    T,N,{m},5,6,f8_r,bf8_r,f32_r,bf16_r,1,2,relu,1,7.5,901,gfx950:xnack-,256\n"
        for m in (4, 8)
    ),
}
