// The bar that resizes the panel, by dragging or by the arrow keys. The panel lies right of it, or below it.

const narrowWindow = matchMedia("(max-width: 800px)");  // as in page.css

function enableDivider(divider, panel) {
  const percent = () => (
    100 * (narrowWindow.matches ? panel.offsetHeight / innerHeight : panel.offsetWidth / innerWidth)
  );
  const describe = () => {
    divider.ariaOrientation = narrowWindow.matches ? "horizontal" : "vertical";
    divider.ariaValueNow = Math.round(percent());
  };
  const resize = (wanted) => {
    document.body.style.setProperty("--panel", `${clamp(wanted, 15, 65)}%`);
    describe();
  };
  divider.onpointerdown = (event) => {
    event.preventDefault();  // or the drag would select text
    divider.setPointerCapture(event.pointerId);
  };
  divider.onpointermove = ({ pointerId, clientX, clientY }) => {
    if (!divider.hasPointerCapture(pointerId)) return;
    resize(100 - 100 * (narrowWindow.matches ? clientY / innerHeight : clientX / innerWidth));
  };
  divider.onkeydown = (event) => {
    const step = { ArrowLeft: 5, ArrowUp: 5, ArrowRight: -5, ArrowDown: -5 }[event.key];
    if (step) resize(percent() + step);
  };
  narrowWindow.onchange = describe;
  describe();
}
