// The first sheet is the reference. A custom element starts itself in the page and in JupyterLab alike.
if (!customElements.get("narrowlab-wipe")) {
  customElements.define("narrowlab-wipe", class extends HTMLElement {
    connectedCallback() {
      this.oninput = ({ target }) => {
        if (target.type === "range") target.parentElement.style.setProperty("--at", `${target.value}%`);
        else this.draw();
      };
      this.onclick = ({ target }) => {
        const chosen = target.closest("button");
        if (!chosen) return;
        for (const button of this.querySelectorAll("button")) button.ariaPressed = button === chosen;
        this.draw();
      };
      if (document.readyState === "loading") addEventListener("DOMContentLoaded", () => this.draw());
      else this.draw();
    }

    async draw() {
      const sheets = [this.querySelector("img"), this.querySelector("[aria-pressed=true] img")];
      await Promise.all(sheets.map((sheet) => sheet.decode()));
      this.querySelector("output").value = sheets[1].parentElement.value;
      const [reference, chosen] = [this.paint(".reference", sheets[0]), this.paint(".chosen", sheets[1])];
      const white = this.querySelector("[name=white]").value;
      const [a, b] = [reference.data, chosen.data];
      for (let at = 0; at < a.length; at += 4) {
        const gap = (channel) => Math.abs(a[at + channel] - b[at + channel]);
        const heat = (3 * 255 * Math.max(gap(0), gap(1), gap(2))) / white; // through red and yellow
        [b[at], b[at + 1], b[at + 2]] = [heat, heat - 255, heat - 510];
      }
      this.context(".difference", chosen.width, chosen.height).putImageData(chosen, 0, 0);
    }

    // Draws the whole sheet, or the one image that the menu names, and returns its pixels.
    paint(canvas, sheet) {
      const index = this.querySelector("[name=image]").value;
      const [columns, rows] = index ? [this.dataset.columns, this.dataset.rows] : [1, 1];
      const [width, height] = [sheet.naturalWidth / columns, sheet.naturalHeight / rows];
      const context = this.context(canvas, width, height);
      context.drawImage(sheet, -(index % columns) * width, -Math.floor(index / columns) * height);
      return context.getImageData(0, 0, width, height);
    }

    context(selector, width, height) {
      const canvas = Object.assign(this.querySelector(selector), { width, height });
      canvas.classList.toggle("enlarged", width <= 256);
      return canvas.getContext("2d", { willReadFrequently: true });
    }
  });
}
