const PATHS = {
  alert: "M12 4 2.5 20h19zM12 10v4M12 17v.01",
  camera: "M3 9a2 2 0 0 1 2-2h2.5L9 4.5h6L16.5 7H19a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2zM12 9.5a3.5 3.5 0 1 0 .01 0",
  check: "m5 12.5 4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6 6 18",
  download: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14",
  flip: "M4 10a8 8 0 0 1 14.5-3M19 3v4.5h-4.5M20 14a8 8 0 0 1-14.5 3M5 21v-4.5h4.5",
  grid: "M4 4h6.5v6.5H4zM13.5 4H20v6.5h-6.5zM4 13.5h6.5V20H4zM13.5 13.5H20V20h-6.5z",
  history: "M12 3.5a8.5 8.5 0 1 0 .01 0M12 7.5V12l3 2",
  merge: "M3 5.5h3l5.5 6.5H21M3 18.5h3l5.5-6.5M17 8l4 4-4 4",
  move: "M4 12h15M13.5 6.5 19 12l-5.5 5.5",
  pencil: "M4 20l1-4.5L16 4.5a1.5 1.5 0 0 1 2 0L19.5 6a1.5 1.5 0 0 1 0 2l-11 11zM14 6.5l3.5 3.5",
  photo: "M5.5 4h13a2 2 0 0 1 2 2v12a2 2 0 0 1-2 2h-13a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2M3.5 17 9 11.5l5 5 2.5-2.5 4 4M15.5 8.5v.01",
  plus: "M12 5v14M5 12h14",
  search: "M10.5 4a6.5 6.5 0 1 0 .01 0M15.5 15.5 20 20",
  spark: "M12 3c.7 5 4 8.3 9 9-5 .7-8.3 4-9 9-.7-5-4-8.3-9-9 5-.7 8.3-4 9-9",
  text: "M4 6h16M4 12h16M4 18h10",
  trash: "M4 7h16M9.5 7V4h5v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  undo: "M8.5 4.5 4 9l4.5 4.5M4 9h10.5a5.5 5.5 0 0 1 0 11H10",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}
