// The dgrad of a 1x1 convolution. A thread makes one channel of ROWS pixels.
// It uses clang's builtins and no HIP header, so it also compiles on a machine without ROCm.
using half = _Float16;

extern "C" __attribute__((global)) void pointwise(const half *dy, const half *w, half *dx, int pixels, int c, int k) {
    int channel = __builtin_amdgcn_workgroup_id_y() * __builtin_amdgcn_workgroup_size_x() + __builtin_amdgcn_workitem_id_x();
    int thread = __builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_y() + __builtin_amdgcn_workitem_id_y();
    for (int row = thread * ROWS; channel < c && row < (thread + 1) * ROWS && row < pixels; row++) {
        float sum = 0;
        for (int i = 0; i < k; i++) sum += float(dy[row * k + i]) * float(w[i * c + channel]);
        dx[row * c + channel] = sum;
    }
}
