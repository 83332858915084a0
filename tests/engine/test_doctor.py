"""`doctor` names what is broken on a machine."""


def test_doctor_finds_a_broken_ffmpeg(cli, monkeypatch):
    assert cli("doctor").code == 0
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "false")
    result = cli("doctor")
    assert result.code == 1
    assert "problem  ffmpeg" in result.out
