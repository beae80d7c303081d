// Draws a picture into a graph's input, one thread for each pixel of the result. `Layout` in runtime/media/picture.py
// describes the result. The filter is Pillow's antialiased bilinear one, with its rounding between the two directions.

struct Job {  // drawing.py packs these fields, in this order
    const unsigned char *source;  // the red of the top left pixel
    unsigned char *target;
    long long row, column, channel, alpha;  // steps in bytes; alpha is 0 for an opaque picture
    float left, top, step_x, step_y;        // where the result starts in the source, and the size of its pixels there
    int source_width, source_height, width, height;
    int sheet_width;  // of the canvas, or of the picture that is cut into patches
    int patch, mirrored, count, fill[3];
};

struct Taps {
    int first, end;
    float centre, reach;

    __device__ Taps(float start, float step, int index, int length) {
        centre = start + (index + 0.5f) * step;
        reach = fmaxf(step, 1.0f);
        first = (int)fmaxf(centre - reach + 0.5f, 0.0f);
        end = (int)fminf(centre + reach + 0.5f, (float)length);
    }

    __device__ float weight(int at) const { return fmaxf(1.0f - fabsf(at + 0.5f - centre) / reach, 0.0f); }
};

extern "C" __global__ void draw(Job job) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= job.count) return;
    int x = index % job.sheet_width, y = index / job.sheet_width;
    if (job.patch) {
        int side = job.patch, place = index / (side * side), columns = job.sheet_width / side;
        x = place % columns * side + index % side;
        y = place / columns * side + index / side % side;
    }
    if (job.mirrored) x = job.sheet_width - 1 - x;
    unsigned char *result = job.target + 3LL * index;
    if (x >= job.width || y >= job.height) {
        for (int c = 0; c < 3; c++) result[c] = job.fill[c];
        return;
    }

    Taps across(job.left, job.step_x, x, job.source_width), down(job.top, job.step_y, y, job.source_height);
    float sum[3] = {0, 0, 0}, total = 0;
    for (int row = down.first; row < down.end; row++) {
        float row_sum[3] = {0, 0, 0}, row_total = 0;
        for (int column = across.first; column < across.end; column++) {
            const unsigned char *pixel = job.source + row * job.row + column * job.column;
            float weight = across.weight(column), opacity = job.alpha ? pixel[job.alpha] / 255.0f : 1.0f;
            for (int c = 0; c < 3; c++) row_sum[c] += weight * (255 + opacity * (pixel[c * job.channel] - 255));
            row_total += weight;
        }
        float weight = down.weight(row);
        for (int c = 0; c < 3; c++) sum[c] += weight * floorf(row_sum[c] / row_total + 0.5f);
        total += weight;
    }
    for (int c = 0; c < 3; c++) result[c] = (unsigned char)(sum[c] / total + 0.5f);
}
