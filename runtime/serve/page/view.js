// Draws the photo with its detections, and lets the user drag a box on it.

import { maskPath } from "./masks.js";

const SMALLEST_DRAG = 8; // screen pixels; less than this is a click

export const colour = (classId) => `hsl(${((0.15 + classId * 0.618) % 1) * 360} 100% 67%)`;

export class View {
  #image;
  #detections = [];
  #drag = null; // x1, y1, x2, y2 in the image's pixels
  #scale = 1; // screen pixels for each of the image's

  constructor(canvas, onBox) {
    this.canvas = canvas;
    new ResizeObserver(() => this.#draw()).observe(canvas.parentElement);
    canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.#drag = [...this.#point(event), ...this.#point(event)];
    };
    canvas.onpointermove = (event) => {
      if (!this.#drag) return;
      this.#drag.splice(2, 2, ...this.#point(event));
      this.#draw();
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      if (!this.#drag) return;
      const [x1, y1, x2, y2] = this.#drag;
      this.#drag = null;
      this.#draw();
      const side = Math.min(Math.abs(x2 - x1), Math.abs(y2 - y1)) * this.#scale;
      if (event.type === "pointerup" && side >= SMALLEST_DRAG) {
        onBox([Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)]);
      }
    };
  }

  show(image, detections) {
    [this.#image, this.#detections] = [image, detections];
    this.#draw();
  }

  #point({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    const within = (offset, limit) => Math.round(Math.min(Math.max(offset / this.#scale, 0), limit));
    return [within(clientX - left, this.#image.width), within(clientY - top, this.#image.height)];
  }

  #draw() {
    if (!this.#image) return;
    const { canvas } = this, { width, height } = this.#image, room = canvas.parentElement;
    const scale = (this.#scale = Math.min(room.clientWidth / width, room.clientHeight / height));
    Object.assign(canvas, { width: width * scale * devicePixelRatio, height: height * scale * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width * scale}px`, height: `${height * scale}px` });
    const pen = canvas.getContext("2d"), bestLast = this.#detections.toReversed();

    pen.scale(scale * devicePixelRatio, scale * devicePixelRatio);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(this.#image, 0, 0);
    pen.globalAlpha = 0.4;
    for (const each of bestLast.filter(({ mask }) => mask)) {
      pen.fillStyle = colour(each.class_id);
      pen.fill((each.path ??= maskPath(each.mask)));
    }

    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    Object.assign(pen, { globalAlpha: 1, lineWidth: 2, font: "600 13px system-ui, sans-serif" });
    const outline = (box, style) => {
      const [x1, y1, x2, y2] = box.map((edge) => edge * scale);
      pen.strokeStyle = pen.fillStyle = style;
      pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
      return [x1, y1];
    };
    for (const { box, label, score, class_id } of bestLast) {
      const [x, y] = outline(box, colour(class_id)), caption = `${label} ${score.toFixed(2)}`;
      const length = pen.measureText(caption).width + 10;
      const left = Math.max(Math.min(x - 1, width * scale - length), 0), top = Math.max(y - 19, 0);
      pen.fillRect(left, top, length, 19);
      pen.fillStyle = "black";
      pen.fillText(caption, left + 5, top + 14);
    }
    if (this.#drag) {
      outline(this.#drag, "black");
      pen.setLineDash([6, 6]);
      outline(this.#drag, "white");
    }
  }
}
