import pytest

from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.cluster import users
from statemachine.model.cluster.users import Role, User, UserInfo


def test_a_users_key_is_replaced_only_by_removing_the_user_first(world):
    world.call(users.add, User("billing", Role.WRITER, "old"))
    with pytest.raises(Conflict, match="raftctl user rm"):
        world.call(users.add, User("billing", Role.ADMIN, "new"))

    world.call(users.remove, "billing")
    world.call(users.add, User("billing", Role.READER, "new"))

    assert users.everyone(world.view) == [UserInfo("billing", "reader", "new")]


def test_removing_an_unknown_user_names_it(world):
    with pytest.raises(NotFound, match="billing"):
        world.call(users.remove, "billing")
