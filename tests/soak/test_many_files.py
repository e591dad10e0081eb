"""Many large files, one to a task, at full size."""

import pytest

from tests.soak.test_processes import report
from tests.system.jobs import many_files

pytestmark = pytest.mark.timeout(1800)


def test_2000_files_of_1_mb_arrive_though_the_submitter_and_a_manager_die(cluster, tmp_path):
    report("One file for each task", many_files.checksum_through_two_deaths(cluster, tmp_path, 2000))
