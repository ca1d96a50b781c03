"""The credentials of the calling key's users. A value goes in, and never comes out again."""

from typing import Annotated

from litestar import Router, delete, get, put
from litestar.params import FromPath, PathParameter
from msgspec import Struct

from gateway.api.request import ApiRequest
from gateway.api.users import user_in_path

Name = Annotated[str, PathParameter(description="The credential's name: up to 64 letters, digits, `_`, `.` and `-`.")]


class CredentialValue(Struct, forbid_unknown_fields=True):
    value: str
    """The secret, such as the user's token. No route gives it back."""


class CredentialNames(Struct):
    credentials: list[str]
    """The names of the user's credentials, without their values."""


class StoredCredential(Struct):
    name: str
    """What stands for NAME in the placeholder `{{credential.NAME}}`."""


class DeletedCredential(Struct):
    name: str
    """The credential's name."""
    deleted: bool = True
    """Always true."""


@get("/")
async def list_credentials(request: ApiRequest, user: FromPath[str]) -> CredentialNames:
    """The names of a user's credentials."""
    return CredentialNames(await request.services.credentials.names(*keeper_and_user(request, user)))


@put("/{name:str}", body=CredentialValue)
async def store_credential(request: ApiRequest, user: FromPath[str], name: Name) -> StoredCredential:
    """Store a secret that tools use when they act for this user, in place of any of that name."""
    keeper, user = keeper_and_user(request, user)
    given = await request.parse(CredentialValue)
    await request.services.credentials.put(keeper, user, name, given.value)
    return StoredCredential(name)


@delete("/{name:str}", status_code=200)
async def delete_credential(request: ApiRequest, user: FromPath[str], name: Name) -> DeletedCredential:
    """Calls that need it fail from now on."""
    await request.services.credentials.delete(*keeper_and_user(request, user), name)
    return DeletedCredential(name)


def keeper_and_user(request: ApiRequest, user: str) -> tuple[str, str]:
    """The key's name and the user."""
    request.principal.require_key()
    user = user_in_path(request, user)
    request.principal.require_own_user(user)
    request.activity.concerns = request.principal.key.name, user
    return request.principal.key.keeper, user


router = Router(
    "/api/users/{user:str}/credentials",
    route_handlers=[list_credentials, store_credential, delete_credential],
    tags=["credentials"],
)
