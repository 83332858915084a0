<!-- One arm: six hinges and a parallel gripper. At zero angles it points along +x. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>

  <asset>
    <material name="shell" rgba="0.93 0.94 0.96 1" specular="0.4" shininess="0.6"/>
    <material name="accent" rgba="0.16 0.47 0.84 1" specular="0.4" shininess="0.6"/>
    <material name="metal" rgba="0.2 0.22 0.26 1" specular="0.3"/>
  </asset>

  <default>
    <geom contype="0" conaffinity="0" material="shell" density="500"/>
    <joint armature="0.05" damping="1"/>
    <position kp="400" kv="14" forcerange="-40 40" inheritrange="1"/>
    <default class="hub">
      <geom type="cylinder" zaxis="0 1 0" material="accent"/>
    </default>
    <default class="solid">
      <geom contype="1" conaffinity="1"/>
      <default class="finger">
        <geom type="box" size="0.04 0.004 0.009" material="metal" condim="4"
              friction="1.5 0.02 0.001" solref="0.012 1" solimp="0.95 0.99 0.001" priority="1"/>
        <joint type="slide" range="0 0.048" armature="0.2" damping="8"/>
      </default>
    </default>
  </default>

  <worldbody>
    <body name="base">
      <geom type="cylinder" size="0.07 0.012" pos="0 0 0.012" material="metal"/>
      <body name="turret" pos="0 0 0.024" gravcomp="1">
        <joint name="waist" axis="0 0 1" range="-2.6 2.6"/>
        <geom type="cylinder" size="0.048 0.045" pos="0 0 0.045"/>
        <geom class="hub" size="0.042 0.052" pos="0 0 0.116"/>
        <body name="upper_arm" pos="0 0 0.116" gravcomp="1">
          <joint name="shoulder" axis="0 1 0" range="-2.9 0.4"/>
          <geom class="solid" type="capsule" size="0.028" fromto="0.03 0 0 0.25 0 0"/>
          <body name="elbow" pos="0.25 0 0" gravcomp="1">
            <joint name="elbow" axis="0 1 0" range="-0.2 2.9"/>
            <geom class="hub" size="0.035 0.04"/>
            <body name="forearm" gravcomp="1">
              <joint name="forearm_roll" axis="1 0 0" range="-3 3"/>
              <geom type="capsule" size="0.022" fromto="0.02 0 0 0.24 0 0"/>
              <body name="wrist" pos="0.24 0 0" gravcomp="1">
                <joint name="wrist_pitch" axis="0 1 0" range="-2.2 2.2"/>
                <geom class="hub" size="0.026 0.03"/>
                <body name="hand" gravcomp="1">
                  <joint name="wrist_roll" axis="1 0 0" range="-3 3"/>
                  <geom type="cylinder" size="0.018" fromto="0.01 0 0 0.05 0 0"/>
                  <geom name="palm" class="solid" type="box" size="0.012 0.058 0.014"
                        pos="0.06 0 0" material="accent"/>
                  <site name="grasp" pos="0.138 0 0" size="0.004" group="4"/>
                  <camera name="wrist" pos="0.04 0 0.065" xyaxes="0 -1 0 0.42 0 0.91" fovy="75"/>
                  <body name="finger_a" pos="0.112 0.004 0" gravcomp="1">
                    <joint name="gripper" class="finger" axis="0 1 0"/>
                    <geom name="finger_a" class="finger"/>
                  </body>
                  <body name="finger_b" pos="0.112 -0.004 0" gravcomp="1">
                    <joint name="gripper_mirror" class="finger" axis="0 -1 0"/>
                    <geom name="finger_b" class="finger"/>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <contact>
    <exclude body1="finger_a" body2="finger_b"/>
  </contact>

  <equality>
    <joint joint1="gripper" joint2="gripper_mirror" solref="0.01 1" solimp="0.98 0.999 0.001"/>
  </equality>

  <actuator>
    <position name="waist" joint="waist"/>
    <position name="shoulder" joint="shoulder"/>
    <position name="elbow" joint="elbow"/>
    <position name="forearm_roll" joint="forearm_roll"/>
    <position name="wrist_pitch" joint="wrist_pitch"/>
    <position name="wrist_roll" joint="wrist_roll"/>
    <position name="gripper" joint="gripper" kp="800" kv="10" forcerange="-15 15"/>
  </actuator>
</mujoco>
