#!/bin/sh
# GPU tests under compute-sanitizer, once for each of TOOLS. The arguments are pytest's.
set -u
[ $# -gt 0 ] || set -- tests/gpu/test_every_kernel.py tests/gpu/test_links.py::test_a_link

# Each tensor is then an allocation of its own, whose bounds the sanitizer knows.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1

status=0
for tool in ${TOOLS:-memcheck racecheck}; do
    if compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 9 --print-limit 20 \
        "${PYTHON:-python3}" -m pytest -q -p no:benchmark -n "${PROCESSES:-8}" "$@"; then
        echo "$tool: passed"
    else
        echo "$tool: FAILED"
        status=1
    fi
done
exit $status
