/* dx[pixel][c] = sum over k of dy[pixel][k] * w[k][c]: the dgrad of a 1x1 convolution. */
void pointwise(const float *dy, const float *w, float *dx, int pixels, int c, int k) {
    for (int top = 0; top < pixels; top += TILE_M)
        for (int left = 0; left < c; left += TILE_N) {
            float sums[TILE_M][TILE_N] = {0};
            int rows = pixels - top < TILE_M ? pixels - top : TILE_M;
            for (int i = 0; i < k; i++)
                for (int m = 0; m < rows; m++)
                    for (int j = 0; j < TILE_N; j++) sums[m][j] += dy[(top + m) * k + i] * w[i * c + left + j];
            for (int m = 0; m < rows; m++)
                for (int j = 0; j < TILE_N; j++) dx[(top + m) * c + left + j] = sums[m][j];
        }
}
