// Draws a plotly figure to suit the page's width and colours, and again when they change.
// Its title and menu become HTML, since plotly's can neither wrap nor shrink.
window.narrowlabChart ??= (place, figure) => {
  const [INK, GRID, NARROW, PRINTED] = ["#1c2330", "#e6e9ef", 600, 700];
  const LIFT = 0.22; // towards white on a dark page, the same for all so that shades stay apart
  const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "triangle-down", "x"];
  const text = (html) => new DOMParser().parseFromString(html.replaceAll("<br>", " "), "text/html").body.textContent;
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const { title, updatemenus: menus = [] } = figure.layout;
  const views = menus.length === 1 && menus[0].buttons.every((one) => one.method === "update") ? menus[0].buttons : [];

  const caption = place.previousElementSibling;
  add(caption, "span", { textContent: [title?.text, title?.subtitle?.text].filter(Boolean).map(text).join(". ") });
  const menu = views.length ? add(caption, "select", { ariaLabel: "View", style: "max-width: 100%; font: inherit" }) : null;
  for (const view of views) add(menu, "option", { textContent: text(view.label) });

  const lifted = (hex) => {
    const channels = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
    return `rgb(${channels.map((one) => Math.round(one + (255 - one) * LIFT)).join(", ")})`;
  };
  const darkened = (swaps) => (key, value) => {
    const swap = (one) => swaps[one] ?? (/^#[0-9a-f]{6}$/i.test(one) ? lifted(one) : one);
    return /color$/.test(key) ? (Array.isArray(value) ? value.map(swap) : swap(value)) : value;
  };

  const narrowed = ({ data, layout }) => {
    const short = (name) => (name.includes(" ") ? name.replace(" ", "<br>") : name.split(".").slice(-2).join("."));
    const names = [...data.flatMap((one) => (Array.isArray(one.y) ? one.y : [])), ...(layout.yaxis?.ticktext ?? [])];
    const long = names.filter((one) => typeof one === "string" && one.length > 17 && /[ .]/.test(one));
    layout.yaxis = { ...layout.yaxis, labelalias: Object.fromEntries(long.map((one) => [one, short(one)])) };
    const shapes = data.flatMap((one) => (Array.isArray(one.x) ? one.x : [])).filter((one) => /×.*→/.test(one));
    const broken = shapes.map((one) => [one, one.replace("×", "×<br>")]);
    layout.xaxis = { ...layout.xaxis, labelalias: Object.fromEntries(broken), autotickangles: [0, 90] };
    layout.font = { ...layout.font, size: 11 };
    Object.assign(layout.margin, { l: 10, r: data.some((one) => one.mode === "text") ? 84 : 12 });
    if (data.some((one) => one.mode === "markers+text")) { // names beside dots would collide
      for (const one of data) Object.assign(one, { showlegend: one.mode === "markers+text", mode: one.mode?.replace("+text", "") });
      data.forEach((one, at) => one.marker && (one.marker.symbol ??= SYMBOLS[at % SYMBOLS.length]));
      layout.showlegend = true;
    }
    if (layout.showlegend && layout.legend?.orientation !== "h") {
      layout.legend = { orientation: "h", yref: "container", y: 0, yanchor: "bottom", x: 0 };
      layout.height += 10 * data.filter((one) => one.visible !== false).length;
    }
    if (layout.coloraxis?.colorbar) {
      Object.assign(layout.coloraxis.colorbar, { orientation: "h", yref: "container", y: 0, yanchor: "bottom", thickness: 10 });
      delete layout.coloraxis.colorbar.title; // the caption says it
      layout.height += 40;
    }
  };

  const print = matchMedia("print");
  let [isPrinting, drawn] = [false, ""];
  const draw = () => {
    const style = getComputedStyle(place);
    const [ink, paper, rule] = ["--ink", "--paper", "--rule"].map((name) => style.getPropertyValue(name).trim());
    const onPaper = isPrinting || print.matches;
    const isDark = !onPaper && style.colorScheme === "dark";
    const width = onPaper ? PRINTED : place.parentElement.clientWidth || PRINTED;
    if (drawn === (drawn = [width, isDark, menu?.selectedIndex].join())) return;
    const swaps = { [INK]: ink, [GRID]: rule, white: paper, "#f0f2f6": rule };
    const copy = JSON.parse(JSON.stringify({ ...figure, views }), isDark ? darkened(swaps) : undefined);
    const { data, layout, config } = copy;
    const spared = (layout.margin?.t ?? 100) - 30; // the toolbar keeps a strip of its own
    Object.assign(layout, { width, height: (layout.height ?? 450) - spared, title: undefined, margin: { ...layout.margin, t: 30 } });
    if (menu) delete layout.updatemenus;
    if (isDark) {
      Object.assign(layout, { paper_bgcolor: paper, plot_bgcolor: paper, font: { ...layout.font, color: ink } });
      if (layout.coloraxis) layout.coloraxis.reversescale = true;
    }
    if (width < NARROW) narrowed(copy);
    place.style.height = `${layout.height}px`;
    Plotly.newPlot(place, data, layout, { ...config, responsive: false }); // which forgets any zoom
    if (menu?.selectedIndex) Plotly.update(place, ...copy.views[menu.selectedIndex].args);
  };

  if (menu) menu.onchange = draw;
  for (const query of [print, matchMedia("(prefers-color-scheme: dark)")]) query.addEventListener("change", draw);
  for (const event of ["beforeprint", "afterprint"]) addEventListener(event, () => draw((isPrinting = event === "beforeprint")));
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(place.parentElement);
  draw();
};
