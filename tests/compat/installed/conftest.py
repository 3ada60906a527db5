import pytest

import aiograph.compat

aiograph.compat.install()


@pytest.fixture(params=["invoke", "ainvoke"])
def call(request):
    async def call(agent, *arguments, **options):
        result = getattr(agent, request.param)(*arguments, **options)
        return await result if request.param == "ainvoke" else result

    return call
