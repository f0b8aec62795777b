// The heat stencil in one launch, with CUDA's own grid barrier.
#include <cooperative_groups.h>

// Each block has `cells` cells of each of the two rods.
extern "C" __global__ void heat(float* rods, int steps, int cells) {
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    const int n = gridDim.x * cells, first = blockIdx.x * cells;
    for (int step = 0; step < steps; ++step) {
        const float* from = rods + step % 2 * n;
        float* to = rods + (step + 1) % 2 * n;
        for (int i = first + threadIdx.x; i < first + cells; i += blockDim.x) {
            const float left = i > 0 ? from[i - 1] : 0, right = i < n - 1 ? from[i + 1] : 0;
            to[i] = (left + right + 2 * from[i]) * 0.25f;
        }
        grid.sync();
    }
}
