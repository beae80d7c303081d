// Reads COCO's compressed run-length masks.

/** The lengths of the runs, which go down the columns and start outside the mask. */
export function runLengths(counts) {
  const runs = [];
  for (let position = 0; position < counts.length; ) {
    let value = 0, scale = 1, digit;
    do {
      digit = counts.charCodeAt(position++) - 48; // five bits of the number, and a sixth for "more follow"
      value += (digit & 31) * scale;
      scale *= 32;
    } while (digit & 32);
    if (digit & 16) value -= scale;
    runs.push(runs.length > 2 ? value + runs.at(-2) : value);
  }
  return runs;
}

/** The mask as a shape, in the image's pixels. */
export function maskPath({ size: [height], counts }) {
  const path = new Path2D();
  let start = 0;
  runLengths(counts).forEach((length, index) => {
    const end = start + length;
    while (index % 2 && start < end) {
      const top = start % height, span = Math.min(height - top, end - start);
      path.rect(Math.floor(start / height), top, 1, span);
      start += span;
    }
    start = end;
  });
  return path;
}
