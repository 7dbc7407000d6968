// A camera preview. Only the preview is ever mirrored: a photo is the whole frame, as the camera saw it.

import { h } from "./dom.js";

const REASONS = {
  NotAllowedError: "The browser was not allowed to use the camera. Allow it from the icon beside the address.",
  NotFoundError: "No camera was found on this device.",
  NotReadableError: "The camera is in use by another program, or is switched off.",
};

export class Camera {
  video = h("video", { muted: true, playsInline: true, autoplay: true, "aria-label": "Camera preview" });
  hasOthers = false;
  #facing = "environment";
  #turn = 0;

  /** `onLost` is told why the camera did not start, or stopped. */
  constructor(onLost) {
    this.onLost = (reason) => (this.stop(), onLost(`${reason} You can still choose photos from your files.`));
  }

  /** Resolves to whether it is on. */
  async start() {
    this.stop();
    const turn = this.#turn;
    if (!navigator.mediaDevices?.getUserMedia) {
      this.onLost(isSecureContext ? "This browser has no camera." : "Browsers offer the camera only over HTTPS or on localhost.");
      return false;
    }
    try {
      const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: this.#facing, width: 1280, height: 720 } });
      const [track] = stream.getTracks();
      if (turn !== this.#turn) return track.stop(), false; // stopped while the browser was asking
      track.onended = () => this.onLost("The camera was disconnected.");
      this.video.classList.toggle("mirrored", track.getSettings().facingMode !== "environment");
      this.video.srcObject = stream;
      await this.video.play();
      const devices = await navigator.mediaDevices.enumerateDevices();
      this.hasOthers = Boolean(track.getSettings().facingMode) && devices.filter(({ kind }) => kind === "videoinput").length > 1;
    } catch (error) {
      if (turn === this.#turn) this.onLost(REASONS[error.name] ?? `The camera did not start: ${error.message}.`);
    }
    return turn === this.#turn;
  }

  flip() {
    this.#facing = this.#facing === "user" ? "environment" : "user";
    return this.start();
  }

  stop() {
    this.#turn += 1;
    this.video.srcObject?.getTracks().forEach((track) => track.stop());
    this.video.srcObject = null;
  }

  /** Resolves to a JPEG file, or to null while there is no picture. */
  async photo() {
    if (!this.video.videoWidth) return null;
    const canvas = h("canvas", { width: this.video.videoWidth, height: this.video.videoHeight });
    canvas.getContext("2d").drawImage(this.video, 0, 0);
    const blob = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
    return Object.assign(new File([blob], "camera.jpg", { type: blob.type }), { isShot: true });
  }
}
