#!/bin/bash
# Run the commands behind docs/performance.md, as far as this machine can: benchmarks/remake.sh FOLDER [SECTION...]
# Each run leaves its tables in a text file, and each of the profiler its plots in a page.
set -u
mkdir -p "$1" && out=$(cd "$1" && pwd) && shift && cd "$(dirname "$0")/.." || exit 2
failed=0

fail() { echo "FAILED: $1" >&2; failed=1; }
run() {
    name=$out/$(echo "${*//$out\//}" | tr -cs 'A-Za-z0-9.\n' - | cut -c1-200)
    echo "$*"
    [[ $1 = dnnkit && $2 != tune ]] && set -- "$@" --html "$name.html"
    "$@" >"$name.txt" || fail "$*"
}
one() { run dnnkit profile "$@" --threads 1; }
both() { one "$@"; run dnnkit profile "$@" --threads 2; }
card() { for type in float16 bfloat16; do run dnnkit profile "$@" --device cuda --dtype $type; done; }

convolution() {
    for suite in resnet50 'resnet50 --match 3x3s1' 'resnext101 --match grouped' 'mobilenet_v2 --match depthwise' vgg19 unet3d; do
        both $suite --against all
    done
    one resnet50 --dtype bfloat16 --against all
    for suite in mobilenet_v2 convnext; do one $suite --match depthwise --layout contiguous --against all; done
    dnnkit profile resnet50 --against all --threads 1 --json >"$out/resnet50.jsonl" &&
        python benchmarks/plot.py "$out/resnet50.jsonl" >"$out/resnet50.svg" || fail "the plot"
    for batch in 1 32; do
        for threads in 1 "$(nproc)"; do
            run dnnkit profile resnet50 --batch-size $batch --against torch,onnxruntime --threads "$threads"
        done
    done
    python benchmarks/uncommon.py >"$out/uncommon.txt"
    run dnnkit replay "$out/uncommon.txt" --against all --threads 1
    if [[ ${DNNKIT_WORKLOADS:-} ]]; then
        python benchmarks/sample.py "$DNNKIT_WORKLOADS"/{benchdnn/conv/shapes_*,miopen/*/*.txt} |
            grep -v -e --dtype -e 192,192,192 >"$out/sample.txt" # Racing that volume needs over 23 GB.
        run dnnkit replay "$out/sample.txt" --against all --threads 1
        DNNKIT_MAX_ISA=avx2 run dnnkit replay "$out/sample.txt" --against torch,openvino --threads 1
    fi
}
gradients() {
    for arguments in 'resnet50 --batch-size '{4,32} 'resnet50 --batch-size 4 --layout contiguous' \
        'grouped-layers --batch-size 2'; do
        both $arguments --direction data,weights --against torch
    done
    both unet3d --direction all --against torch
    both long-windows --against torch
}
choosing() {
    for suite in {resnet50,mobilenet_v2,vgg19,resnext3d,grouped-layers,long-windows}' --direction all' \
        fbgemm-layers batch-norm im2col-layers col2im-layers; do
        run dnnkit tune $suite --dry-run --seconds 4 --threads 1
    done
}
integers() {
    both fbgemm-layers --against all
    both fbgemm-layers --batch-size 50 --match '^(?!.*320)' --against all
    both resnet50 --dtype int8 --against all
}
layers() {
    for arguments in {im2col,col2im}'-layers --order '{gemm,unfold}; do one $arguments --against torch; done
    for layout in channels_last contiguous; do
        both batch-norm --layout $layout --against torch
        both batch-norm --layout $layout --no-residual --activation identity --against torch
        one layers --layout $layout --against all
    done
    both batch-norm --match '256x56x56.(training|backward)' --batch-size 32 --against torch
    both rnn --match 'h256.n(1|32)\.' --against all
    one linear-layers --against all
    run python benchmarks/cpu_ulp.py
    run python benchmarks/latency.py
    run python -m benchmarks.scaling
    run python -m benchmarks.neighbours
}
models() {
    for arguments in '--threads '{1,2} '--threads 2 --train --batch 8'; do run python benchmarks/models.py $arguments; done
    run python benchmarks/onnx_networks.py "$out/networks"
    for network in "$out"/networks/*.onnx; do both "$network" --against onnxruntime,openvino; done
}
gpu() {
    python -c 'import torch, sys; sys.exit(not torch.cuda.is_available())' || { echo "No GPU."; return; }
    for suite in 'resnet50 --batch-size '{1,128} 'resnext101 --match grouped --batch-size 50' \
        {'convnext --batch-size 128','csn152 --batch-size 8'}' --match depthwise'; do
        card $suite --direction forward --against torch
        card $suite --direction data,weights --against torch
    done
    run dnnkit profile fbgemm-layers --match grouped --batch-size 50 --device cuda --against torch
    for arguments in {im2col,col2im}'-layers --order '{gemm,unfold}; do card $arguments --batch-size 64; done
    for layout in channels_last contiguous; do
        card batch-norm --batch-size 128 --layout $layout --against torch,inductor
        card batch-norm --batch-size 128 --layout $layout --no-residual --activation identity --against torch
        card layers --batch-size 256 --layout $layout --against torch,inductor
    done
    card rnn --against torch
    card linear-layers --against torch
    run python benchmarks/models.py --device cuda --train --batch 128 --networks resnet50 resnext50
    [[ ${DNNKIT_WORKLOADS:-} ]] && run python benchmarks/gpu_replay.py "$DNNKIT_WORKLOADS"/miopen/*/*.txt
    run python benchmarks/gpu_ulp.py
    run python benchmarks/latency.py cuda
}

for section in ${@:-convolution gradients choosing integers layers models gpu}; do "$section"; done
exit $failed
