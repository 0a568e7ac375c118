import pytest


@pytest.mark.parametrize("path", ["/console", "/console/", "/docs"])
async def test_page_is_served_without_a_key_and_with_a_strict_content_security_policy(api, path):
    response = await api.get(path, headers={"Authorization": ""}, follow_redirects=True)
    assert response.status_code == 200
    assert response.url.path == path.rstrip("/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "unsafe" not in response.headers["content-security-policy"]


@pytest.mark.parametrize("path", ["/console/__init__.py", "/console/..%2F__init__.py", "/console/lib", "/docs/core.py"])
async def test_file_that_is_not_a_web_asset_is_not_served(api, path):
    assert (await api.get(path)).status_code == 404
