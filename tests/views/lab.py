"""A driver that operates a notebook in JupyterLab through Playwright."""

import ast
import shutil
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient
from playwright.sync_api import expect

TIMEOUT_S = 120
_SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"
_KERNEL = f"{_SESSION}?.session?.kernel"


def wait_until(condition):
    """Poll ``condition`` and return its first truthy result. Fail after `TIMEOUT_S`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


class LabDriver:
    """One notebook in ``directory``. ``errors`` lists the page's uncaught JavaScript errors."""

    def __init__(self, page, server):
        self.page, self.server, self.root = page, server, Path(server["root_dir"])
        self.directory = Path(tempfile.mkdtemp(dir=self.root))
        self.errors = []
        # Disable the prompt about Jupyter news, which would cover a corner of the page.
        settings = self.root / "etc/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True, exist_ok=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        page.on("pageerror", lambda error: self.errors.append(error.message))

    def open_notebook(self, *sources):
        """Load a notebook with these code cells, run it, and wait for its first figure."""
        self.load_notebook(*sources)
        self.run_all_cells()

    def load_notebook(self, *sources):
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        notebook = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
        nbformat.write(notebook, self.directory / "test.ipynb")
        url, token, name = self.server["url"], self.server["token"], self.directory.name
        self.page.goto(f"{url}lab/workspaces/{name}/tree/{name}/test.ipynb?token={token}")
        self._wait_for_kernel()

    def run_all_cells(self):
        self._wait_for_kernel()
        self._execute_command("notebook:run-all-cells")
        traceback = self.page.locator(".jp-OutputArea-output:has-text('Traceback (most recent')")
        figure = self.page.locator(".js-plotly-plot .main-svg")
        expect(figure.or_(traceback).first).to_be_visible()
        assert not traceback.count(), traceback.inner_text()

    def reload_page(self):
        """Save the notebook and reload the page. The kernel keeps running."""
        self.page.evaluate("window.jupyterapp.commands.execute('docmanager:save').then(() => 0)")
        self.page.reload()
        self._wait_for_kernel()

    def set_theme(self, name):
        """Switch to the "Dark" or the "Light" theme."""
        self._execute_command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator(f"body[data-jp-theme-name='JupyterLab {name}']")).to_be_attached()
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def evaluate(self, expression, setup=""):
        """Run ``setup`` in the notebook's kernel, then return ``expression`` as a literal."""
        kernel_id = self.page.evaluate(f"{_KERNEL}.id")
        connection_file = self.root / f"run/kernel-{kernel_id}.json"
        client = BlockingKernelClient(connection_file=str(connection_file))
        client.load_connection_file()
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            reply = client.execute(
                setup, True, user_expressions={"x": expression}, reply=True, timeout=TIMEOUT_S
            )["content"]
        finally:
            client.stop_channels()
            client.context.destroy()
        result = reply["user_expressions"].get("x", reply)
        assert result["status"] == "ok", f"{result['ename']}: {result['evalue']}"
        return ast.literal_eval(result["data"]["text/plain"])

    def run_code(self, code):
        """Run ``code`` in the notebook's kernel."""
        self.evaluate("None", setup=code)

    def click_button(self, name):
        self.page.locator(".jp-OutputArea").get_by_role("button", name=name, exact=True).click()

    def get_subplot(self, axes):
        """Locate the plot area of the first figure that has these axes, such as "x2y2"."""
        return self.page.locator(f".nsewdrag[data-subplot='{axes}']").first

    def click(self, element, x=0.5, y=0.5):
        """Click once, at fractions of an element's width and height from its top left corner."""
        self._move_mouse(element.bounding_box(), x, y)
        # Plotly reports a click on the last hovered point, which it updates only every 50 ms.
        self.page.evaluate("new Promise(resolve => setTimeout(resolve, 120))")
        self.page.mouse.down()
        self.page.mouse.up()

    def drag(self, element, start, *points):
        """Drag from ``start`` through ``points``, each an (x, y) as in `click`."""
        box = element.bounding_box()
        self._move_mouse(box, *start)
        self.page.mouse.down()
        for point in points:
            self._move_mouse(box, *point, steps=3)
        self.page.mouse.up()

    def close(self):
        self.page.evaluate(f"{_SESSION}?.shutdown()")
        shutil.rmtree(self.root / "etc/lab/user-settings", ignore_errors=True)

    def _execute_command(self, name, **arguments):
        script = "([name, args]) => void window.jupyterapp.commands.execute(name, args)"
        self.page.evaluate(script, [name, arguments])

    def _move_mouse(self, box, x, y, steps=1):
        self.page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=steps)

    def _wait_for_kernel(self):
        is_ready = f"{_KERNEL}?.connectionStatus == 'connected' && {_KERNEL}.status == 'idle'"
        self.page.wait_for_function(is_ready, polling=200)
