"""The Samples tab in JupyterLab."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

# The words are put together in the kernel, so that the notebook's source does not hold them.
CELL = """import torch, qwidget
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20))
analysis = qwidget.analyze(model, torch.arange(12).view(2, 6))
analysis.widget(tokenizer=[f" <i>{'sec' + 'ret'}{number}" for number in range(20)])"""
WIDGET_STATE = """async () => {
    const panel = jupyterapp.shell.currentWidget;
    await jupyterapp.commands.execute("@jupyter-widgets/jupyterlab-manager:saveWidgetState");
    await new Promise((resolve) => setTimeout(resolve, 500));
    await panel.context.save();
    await new Promise((resolve) => setTimeout(resolve, 500));
    await panel.context.save();
    return panel.model.toJSON();
}"""


def test_tokens_by_mouse_and_keyboard_and_never_in_the_notebook(server):
    with server.open("lab", CELL) as tab:
        page = tab.page
        token, detail = page.locator(".qw-samples [data-position]").nth, page.locator(".qw-token-detail")
        expect(page.locator(".qw-idle")).to_be_visible()
        page.get_by_role("tab", name="Samples").click()
        page.locator(".qw-samples").get_by_label("Order").select_option("as in the data")
        page.get_by_role("button", name="Next ▶").click()
        expect(token(0)).to_have_text("<i>secret6")

        token(1).click()
        page.keyboard.press("ArrowRight")
        expect(detail).to_contain_text("“<i>secret8”, position 2")
        token(4).hover()
        expect(detail).to_contain_text("position 4")
        page.get_by_role("button", name="Continue").click()
        expect(page.locator(".qw-continuations dd")).to_have_count(2)
        expect(detail).to_contain_text("position 2")

        notebook = page.evaluate(WIDGET_STATE)
        assert "qw-samples" in json.dumps(notebook["metadata"]["widgets"])
        assert "secret" not in json.dumps(notebook)

        page.reload()
        expect(token(2)).to_have_attribute("aria-selected", "true")
        expect(detail).to_contain_text("position 2")
