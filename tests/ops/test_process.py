from autoassign_jax.ops.process import cgroup_headrooms


def test_the_limits_of_a_cgroup_and_its_parents_count(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step\n3:cpu:/other\n"}
    for group, limit, used in (("job/step", "max", 300), ("job", 1000, 400)):
        files |= {
            f"sys/fs/cgroup/{group}/memory.max": f"{limit}\n",
            f"sys/fs/cgroup/{group}/memory.current": f"{used}\n",
            f"sys/fs/cgroup/{group}/memory.stat": "anon 250\ninactive_file 50\n",
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_headrooms(tmp_path) == [650]
