// Shared-memory atomics in CUDA. Each kernel clears and writes its bins in a loop, so that it is
// right for any number of bins and threads.

// n is a multiple of 4.
extern "C" __global__ void bincount(float* out, const int4* index, const float4* values, int n, int bins) {
    extern __shared__ float sums[];
    for (int b = threadIdx.x; b < bins; b += blockDim.x) sums[b] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n / 4; i += gridDim.x * blockDim.x) {
        const int4 at = index[i];
        const float4 amount = values[i];
        atomicAdd(&sums[at.x], amount.x);
        atomicAdd(&sums[at.y], amount.y);
        atomicAdd(&sums[at.z], amount.z);
        atomicAdd(&sums[at.w], amount.w);
    }
    __syncthreads();
    for (int b = threadIdx.x; b < bins; b += blockDim.x) atomicAdd(&out[b], sums[b]);
}

// With 1024 threads there is one for each element of a 16 x 64 tile. Fewer take several rows each.
extern "C" __global__ void position_table(int* tables, int N) {
    extern __shared__ int counts[];
    const int length = 2 * N - 1, first = blockIdx.x % (N / 64) * 64;
    for (int d = threadIdx.x; d < length; d += blockDim.x) counts[d] = 0;
    __syncthreads();
    const int n = first + threadIdx.x % 64;
    for (int m = first + threadIdx.x / 64; m < N; m += blockDim.x / 64) {
        atomicAdd(&counts[n - m + N - 1], 1);
    }
    __syncthreads();
    int* table = tables + (size_t)blockIdx.x * length;
    for (int d = threadIdx.x; d < length; d += blockDim.x) table[d] = counts[d];
}

// A block takes whole rows of the (Z, N, N) gradient, where N is a multiple of 4.
extern "C" __global__ void diagonal_sums(float* out, const float4* grad, int Z, int N) {
    extern __shared__ float sums[];
    const int length = 2 * N - 1;
    for (int d = threadIdx.x; d < length; d += blockDim.x) sums[d] = 0;
    __syncthreads();
    for (int row = blockIdx.x; row < Z * N; row += gridDim.x) {
        float* shifted = sums + (N - 1 - row % N);
        for (int quad = threadIdx.x; quad < N / 4; quad += blockDim.x) {
            const float4 amount = grad[(size_t)row * (N / 4) + quad];
            atomicAdd(&shifted[4 * quad], amount.x);
            atomicAdd(&shifted[4 * quad + 1], amount.y);
            atomicAdd(&shifted[4 * quad + 2], amount.z);
            atomicAdd(&shifted[4 * quad + 3], amount.w);
        }
    }
    __syncthreads();
    for (int d = threadIdx.x; d < length; d += blockDim.x) atomicAdd(&out[d], sums[d]);
}
