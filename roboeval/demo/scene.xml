<!-- The table top is z = 0. The right arm gives the cube and the left arm receives it. -->
<mujoco model="demo-transfer">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <statistic center="0 0 0.1" extent="1"/>

  <!-- The policy's frames are drawn without shadows or multisampling, which a CPU does slowly. -->
  <visual>
    <quality shadowsize="0" offsamples="0" numslices="12" numstacks="6" numquads="1"/>
    <headlight ambient="0.42 0.42 0.42" diffuse="0.25 0.25 0.25" specular="0 0 0"/>
    <map znear="0.01" shadowclip="1.2"/>
  </visual>

  <asset>
    <model name="arm" file="arm.xml"/>
    <material name="floor" rgba="0.36 0.41 0.49 1" specular="0"/>
    <material name="wall" rgba="0.5 0.56 0.66 1" specular="0" emission="0.25"/>
    <material name="wood" rgba="0.82 0.68 0.5 1" specular="0.1"/>
    <material name="mat" rgba="0.24 0.31 0.36 1" specular="0"/>
    <material name="steel" rgba="0.2 0.22 0.26 1"/>
    <material name="cube" rgba="0.95 0.22 0.16 1" specular="0.2" emission="0.15"/>
  </asset>

  <default>
    <default class="decor">
      <geom type="box" contype="0" conaffinity="0" material="steel"/>
      <default class="wall">
        <geom type="plane" size="4 4 4" material="wall"/>
      </default>
    </default>
  </default>

  <worldbody>
    <light directional="true" pos="0.4 -0.6 1.6" dir="-0.25 0.4 -1" diffuse="0.55 0.54 0.5"/>

    <camera name="front" pos="0 -1.3 0.66" xyaxes="1 0 0 0 0.375 0.927" fovy="42"/>
    <camera name="top" pos="0 0 0.95" xyaxes="1 0 0 0 1 0" fovy="45"/>
    <camera name="angle" pos="-0.74 -1.06 0.76" xyaxes="0.845 -0.535 0 0.235 0.37 0.9" fovy="43"/>

    <geom name="table" type="box" size="0.66 0.42 0.02" pos="0 0 -0.02" material="wood"/>
    <geom class="decor" size="0.32 0.25 0.0003" material="mat"/>
    <geom class="decor" size="0.025 0.025 0.33" pos="0.6 0.36 -0.37"/>
    <geom class="decor" size="0.025 0.025 0.33" pos="-0.6 0.36 -0.37"/>
    <geom class="decor" size="0.025 0.025 0.33" pos="0.6 -0.36 -0.37"/>
    <geom class="decor" size="0.025 0.025 0.33" pos="-0.6 -0.36 -0.37"/>
    <geom name="floor" type="plane" size="4 4 4" pos="0 0 -0.7" material="floor"/>
    <geom class="wall" pos="0 1.6 0.8" zaxis="0 -1 0"/>
    <geom class="wall" pos="0 -3 0.8" zaxis="0 1 0"/>
    <geom class="wall" pos="3 0 0.8" zaxis="-1 0 0"/>
    <geom class="wall" pos="-3 0 0.8" zaxis="1 0 0"/>

    <frame pos="-0.46 0 0">
      <attach model="arm" body="base" prefix="left_"/>
    </frame>
    <frame pos="0.46 0 0" quat="0 0 0 1">
      <attach model="arm" body="base" prefix="right_"/>
    </frame>

    <body name="cube" pos="0.15 0 0.021">
      <freejoint name="cube"/>
      <geom name="cube" type="box" size="0.021 0.021 0.021" mass="0.04" material="cube"/>
    </body>
  </worldbody>
</mujoco>
